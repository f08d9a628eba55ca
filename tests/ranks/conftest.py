"""These tests run on every rank at once: mpiexec -n 3 python -m pytest --with-mpi tests/ranks"""

import tempfile
from pathlib import Path

import pytest

import ringcoll as rc
from ringcoll._transport.limits import Method

SETTINGS = {
    "default": {},
    "tiny-segments": {"segment_bytes": 48},
    "mpi": {"link": "mpi"},
    "mpi-tiny-segments": {"link": "mpi", "segment_bytes": 48},
    "numpy": {"kernels": "numpy", "link": "mpi"},
    "numpy-tiny-segments": {"kernels": "numpy", "segment_bytes": 100},
    "store": {"store": True},
}
FORCED = {
    f"{link}-{algorithm}": {"algorithm": algorithm, "segment_bytes": 256} | settings
    for algorithm in ("ring", "direct")
    for link, settings in (
        ("copies", {"single_copy": "never"}),
        ("mpi", {"link": "mpi"}),
        ("single-copy", {"single_copy": "always"}),
    )
}
FORCED["store-numpy-tiny-segments"] = {"store": True, "kernels": "numpy", "segment_bytes": 100}
# The default times these and takes the fastest. Here each is the only one, with whole segments.
FORCED |= {method.name: {"method": method, "algorithm": "direct"} for method in Method if method}


def ring_from_a_folder(**settings):
    if rc.stats().link != "shm":
        pytest.skip("needs all ranks in one shared memory")
    with tempfile.TemporaryDirectory() as own:
        return rc.Ring.from_store(rc.broadcast(own), rc.rank(), rc.size(), **settings)


def made_or_skipped(settings):
    settings = settings.copy()
    if settings.pop("store", None):
        return ring_from_a_folder(**settings)
    if method := settings.pop("method", None):
        settings["single_copy"] = "always" if "SINGLE" in method.name else "never"
    try:
        ring = rc.Ring(**settings)
    except rc.RingError as error:
        if "RINGCOLL_SINGLE_COPY" not in str(error):
            raise
        pytest.skip(str(error))
    if method:
        if not (memory := ring._communicator.connection.single_host_memory):
            ring.close()
            pytest.skip("needs all ranks in one shared memory")
        memory.methods = 1 << method
    return ring


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.mpi)
            item.add_marker(pytest.mark.timeout(240, method="thread"))


@pytest.fixture(scope="session", params=SETTINGS)
def ring(request):
    with made_or_skipped(SETTINGS[request.param]) as ring:
        yield ring


@pytest.fixture(scope="session", params=SETTINGS | FORCED)
def any_path(request):
    """A ring for each way that data can take."""
    with made_or_skipped((SETTINGS | FORCED)[request.param]) as ring:
        yield ring


@pytest.fixture
def rank():
    return rc.rank()


@pytest.fixture
def size():
    return rc.size()


@pytest.fixture
def needs(size):
    def skip_unless(least, most=None):
        if not least <= size <= (most or size):
            pytest.skip("for another number of ranks")

    return skip_unless
