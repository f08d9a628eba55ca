import pickle
import sys

import pytest
from launching import mpiexec, output_of, run

import ringcoll as rc


def test_importing_starts_neither_mpi_nor_torch():
    code = "import sys, ringcoll; print({'mpi4py.MPI', 'torch'} & set(sys.modules))"
    assert output_of(run([sys.executable, "-c", code])) == "set()\n"


def test_without_a_launcher_the_world_has_one_rank():
    code = "import ringcoll as rc; print(rc.size(), rc.allreduce([1, 2]))"
    assert output_of(run([sys.executable, "-c", code])) == "1 [1 2]\n"


def test_a_job_ends_quietly():
    code = "import ringcoll as rc; ring = rc.Ring(); rc.barrier(ring); rc.barrier()"
    job = mpiexec(2, "-c", code)
    assert (job.returncode, job.stdout, job.stderr) == (0, "", "")


def test_errors_survive_pickling():
    error = pickle.loads(pickle.dumps(rc.PeerError("gone", [2, 1])))
    assert (type(error), str(error), error.ranks) == (rc.PeerError, "gone", [1, 2])


def test_without_the_extension_on_one_rank(extension):
    code = """
import os, sys
if "1" in (os.environ.get("PMI_RANK"), os.environ.get("OMPI_COMM_WORLD_RANK")):
    sys.modules["ringcoll._native"] = None
import ringcoll as rc
assert rc.Ring().stats.link == "mpi" and rc.allreduce([1.5] * 99999)[-1] == 3
try:
    rc.Ring(link="shm")
except rc.RingError as error:
    print(error)
"""
    job = mpiexec(2, "-c", code)
    assert output_of(job).count("on rank 1, the C extension is not") == 2
    assert "use MPI, not shared memory: on rank 1, the C extension is not" in job.stderr


@pytest.mark.slow
@pytest.mark.parametrize("imports", ["ringcoll as rc, torch", "torch._dynamo, ringcoll as rc"])
def test_a_call_under_torch_compile_runs_as_usual(imports):
    pytest.importorskip("torch")
    code = f"""
import {imports}
step = torch.compile(lambda x: rc.grouped_allreduce([2 * x])[0] + x, backend="eager")
for value in (1.0, 2.0, 3.0):
    (total := step(x := torch.full((1,), value, requires_grad=True))).backward()
    assert (total.item(), x.grad.item()) == (5 * value, 5)
"""
    output_of(mpiexec(2, "-m", "mpi4py", "-c", code))
