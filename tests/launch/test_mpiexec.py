from ringcoll._launch.mpiexec import INTEL_MPI, MPICH, OPEN_MPI, Mpiexec


def test_dialects():
    def flags(family, *extra):
        return " ".join(Mpiexec("run", family).command(3, {"a": 2, "b": 1}, ["K"], list(extra)))

    assert flags(MPICH) == "run -n 3 -hosts a:2,b:1"
    assert flags(INTEL_MPI) == "run -n 3 -hosts a,a,b -ppn 1"
    assert flags(OPEN_MPI) == (
        "run -n 3 --oversubscribe --allow-run-as-root --bind-to none --host a:2,b:1 -x K"
    )
    assert "none" not in flags(OPEN_MPI, "--bind-to", "core")
