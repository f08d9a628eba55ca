"""Recovery on a real ipyparallel cluster, whose engines are MPI's ranks."""

import signal
import time

import pytest

from ringcoll._launch.mpiexec import find_mpiexec

ipp = pytest.importorskip("ipyparallel")
pytestmark = [pytest.mark.slow, pytest.mark.timeout(180)]

FAILS_ON_ONE = """
if rc.rank() == 0:
    raise KeyError
print("waiting", flush=True)
rc.allreduce(1)
"""


@pytest.mark.parametrize("engines", [2, 3])
def test_engines_are_interrupted_and_reset(engines, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    cluster = ipp.Cluster(engines="mpi", n=engines, controller_ip="127.0.0.1")
    cluster.config.MPILauncher.mpi_cmd = [find_mpiexec().path]
    with cluster as client:
        view = client[:]
        view.execute("import ringcoll as rc; rc.rank()", block=True)
        for _ in ("in the first call", "in a later one"):
            cell = view.execute(FAILS_ON_ONE)
            while sum(map(bool, cell.stdout)) < engines - 1:
                time.sleep(0.1)
            time.sleep(0.5)
            client.send_signal(signal.SIGINT, block=True)
            errors = [error.ename for error in cell.get(30, return_exceptions=True)]
            assert set(errors) - {"PeerError"} == {"KeyError", "KeyboardInterrupt"}
            with pytest.raises(ipp.RemoteError, match=r"ringcoll\.reset"):
                client[errors.index("KeyboardInterrupt")].execute("rc.allreduce(1)").get(30)
            view.execute("rc.reset(); total = rc.allreduce(10)").get(30)
            assert view["total"] == [10 * engines] * engines
