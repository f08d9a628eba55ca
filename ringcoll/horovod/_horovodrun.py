"""horovodrun: Horovod's launcher flags over `ringcoll run`."""

import argparse
import importlib.util
from collections.abc import Sequence

import ringcoll.horovod
from ringcoll._cli.command import Idle, add_idle_flags, note_idle_flags, run_command
from ringcoll._cli.run import add_host_arguments, split_flags
from ringcoll._launch import Launch, launch
from ringcoll._launch.hosts import given_hosts
from ringcoll.horovod._unsupported import message

_VARIABLES = {
    "--timeline-filename": "HOROVOD_TIMELINE",
    "--stall-check-warning-time-seconds": "HOROVOD_STALL_CHECK_TIME_SECONDS",
    "--stall-check-shutdown-time-seconds": "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS",
}
_ELASTIC = (
    *("--min-np", "--min-num-proc", "--max-np", "--max-num-proc", "--slots-per-host"),
    *("--elastic-timeout", "--reset-limit", "--host-discovery-script"),
)
_IDLE = Idle(
    switches="""--disable-cache --autotune --no-autotune --timeline-mark-cycles
        --no-timeline-mark-cycles --hierarchical-allreduce --no-hierarchical-allreduce
        --hierarchical-allgather --no-hierarchical-allgather --torus-allreduce --no-torus-allreduce
        --mpi-threads-disable --no-mpi-threads-disable --tcp --gloo --jsrun
        --log-with-timestamp --log-without-timestamp --log-hide-timestamp --no-log-hide-timestamp
        -prefix-timestamp --prefix-output-with-timestamp""",
    valued="""--start-timeout --network-interface --network-interfaces --output-filename
        --config-file -p --ssh-port -i --ssh-identity-file --fusion-threshold-mb --cycle-time-ms
        --cache-capacity --autotune-log-file --autotune-warmup-samples --autotune-steps-per-sample
        --autotune-bayes-opt-max-samples --autotune-gaussian-process-noise --num-nccl-streams
        --thread-affinity --gloo-timeout-seconds --log-level""",
)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="horovodrun", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("-v", "--version", action="version", version=ringcoll.horovod.__version__)
    add("-np", "--num-proc", type=int, help="how many ranks")
    add_host_arguments(parser, "-H", "--hosts")
    add("-cb", "--check-build", action="store_true", help="show what is available")
    add("--mpi-args", "--binding-args", action="append", default=[], help="more flags for mpiexec")
    add("--mpi", action="store_true", help="always so")
    add("--verbose", action="store_true", help="print the mpiexec command")
    add("--no-stall-check", action="store_true", help="neither warn nor time out")
    add("--stall-check", dest="no_stall_check", action="store_false", help="the default")
    for flag, variable in _VARIABLES.items():
        add(flag, dest=variable, metavar="VALUE", help=f"sets {variable}")
    add(*_ELASTIC, dest="elastic", help=argparse.SUPPRESS)
    add_idle_flags(parser, _IDLE)
    add("command", nargs=argparse.REMAINDER)
    parser.set_defaults(main=_run)
    return run_command(parser, arguments)


def _run(options: argparse.Namespace) -> int:
    if options.check_build:
        _print_build()
        return 0
    if options.elastic:
        raise ValueError(message("elastic training"))
    note_idle_flags("horovodrun", options)
    variables = {name: value for name in _VARIABLES.values() if (value := getattr(options, name))}
    if options.no_stall_check:
        variables["HOROVOD_STALL_CHECK_DISABLE"] = "1"
    hosts, flags = given_hosts(options.hosts, options.hostfile), split_flags(options.mpi_args)
    job = Launch(options.command, options.num_proc, hosts, variables, flags, tag_output=True)
    return launch(job, verbose=options.verbose)


def _print_build() -> None:
    present = {"MPI", "PyTorch"} if importlib.util.find_spec("torch") else {"MPI"}
    print(f"Horovod v{ringcoll.horovod.__version__} (ringcoll {ringcoll.__version__}):")
    for title, names in (
        ("Frameworks", ("TensorFlow", "PyTorch", "MXNet")),
        ("Controllers", ("MPI", "Gloo")),
        ("Tensor Operations", ("NCCL", "DDL", "CCL", "MPI", "Gloo")),
    ):
        print(f"\nAvailable {title}:")
        for name in names:
            print(f"    [{'X' if name in present else ' '}] {name}")
