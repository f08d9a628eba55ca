import numpy as np
import pytest
from docstrings import check_docstring

import ringcoll as rc


@pytest.mark.parametrize("name", [name for name in rc.__all__ if name.islower() or name == "Ring"])
def test_a_docstring_is_whole_and_its_example_runs(name, needs):
    needs(2, 2)
    check_docstring(getattr(rc, name), np=np, rc=rc)
