"""tests/front_ends/test_backend.py starts these."""

import itertools
import os
import warnings

import pytest
import torch.distributed as dist

import ringcoll as rc
import ringcoll.torch

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


_first_group_numbers = itertools.count(0, 1000)


@pytest.fixture(scope="module", autouse=True)
def world():
    """Each module starts the backend again."""
    # Under an old group's name, Gloo would find old addresses in torchrun's store.
    dist.distributed_c10d._world.group_count = next(_first_group_numbers)
    with warnings.catch_warnings(action="error", category=FutureWarning):
        dist.init_process_group("ringcoll", init_method="mpi://")
    yield
    rc.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def gloo(world):
    return dist.new_group(backend="gloo")


@pytest.fixture(params=["gloo", "ringcoll"])
def group(request):
    """A test that takes this shows that it expects of ringcoll what Gloo does."""
    return request.getfixturevalue("gloo") if request.param == "gloo" else dist.group.WORLD
