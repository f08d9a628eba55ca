import jax
import pytest

import ringcoll.jax  # noqa: F401  (before JAX computes anything)


@pytest.fixture(params=["eager", "jit"])
def mode(request):
    return jax.jit if request.param == "jit" else lambda function: function
