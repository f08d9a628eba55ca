import pytest


@pytest.fixture(autouse=True)
def _needs_the_extension(extension):
    pass


@pytest.fixture(params=["folder", "torch"])
def store(request, tmp_path):
    """Gives each process its end of one store."""
    if request.param == "folder":
        return lambda: tmp_path / "not" / "there yet"
    dist = pytest.importorskip("torch.distributed")
    return lambda: dist.FileStore(str(tmp_path / "store"), -1)
