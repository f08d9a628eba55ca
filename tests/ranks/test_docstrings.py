from operator import attrgetter

import numpy as np
import pytest
from docstrings import check_docstring

import ringcoll as rc

NAMES = [name for name in rc.__all__ if name.islower() and name != "exact"]
NAMES += ["Ring", "Ring.from_store", *(f"exact.{name}" for name in rc.exact.__all__)]


@pytest.mark.parametrize("name", NAMES)
def test_a_docstring_is_whole_and_its_example_runs(name, needs):
    needs(2, 2)
    check_docstring(attrgetter(name)(rc), np=np, rc=rc)
