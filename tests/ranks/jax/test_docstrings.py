import jax
import pytest
from docstrings import check_docstring

import ringcoll as rc
import ringcoll.jax as rj


@pytest.mark.parametrize("name", rj.__all__)
def test_a_docstring_is_whole_and_its_example_runs(name, needs):
    needs(2, 2)
    check_docstring(getattr(rj, name), jax=jax, jnp=jax.numpy, rc=rc, rj=rj)
