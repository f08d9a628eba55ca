import os
import signal

import pytest
from hypothesis import settings

from ringcoll._extension import native
from ringcoll._launch.mpiexec import MPICH, find_mpiexec

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Open MPI otherwise refuses to run as root, or with more ranks than cores.
os.environ.setdefault("OMPI_ALLOW_RUN_AS_ROOT", "1")
os.environ.setdefault("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")
os.environ.setdefault("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe")
# It also spends a second of each job looking for fast networks.
os.environ.setdefault("OMPI_MCA_pml", "ob1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Open MPI gives each rank a terminal, and pytest would colour its reports there.
os.environ["NO_COLOR"] = "1"
# Unbuffered, `print` writes each word by itself, and mpiexec mixes the ranks' words.
os.environ.pop("PYTHONUNBUFFERED", None)

# Under nohup or a shell's `&`, jobs would inherit that these are ignored, but not a handler.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.fixture
def mpich():
    if find_mpiexec().family != MPICH:
        pytest.skip("only MPICH can pretend that one host is two")


@pytest.fixture
def extension():
    if native is None:
        pytest.skip("needs the C extension")
