"""horovodrun: Horovod's launcher flags over `ringcoll run`."""

import argparse
import importlib.util
from collections.abc import Sequence

import ringcoll.horovod
from ringcoll._cli.command import Idle, add_idle_flags, note_idle_flags, run_command
from ringcoll._cli.run import add_host_arguments, split_flags
from ringcoll._launch import Launch, launch
from ringcoll._launch.hosts import given_hosts
from ringcoll.horovod._elastic.driver import launch_elastic
from ringcoll.horovod._elastic.rules import Elastic

_VARIABLES = {
    "--timeline-filename": "HOROVOD_TIMELINE",
    "--stall-check-warning-time-seconds": "HOROVOD_STALL_CHECK_TIME_SECONDS",
    "--stall-check-shutdown-time-seconds": "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS",
}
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
    _add_elastic_arguments(parser)
    add_idle_flags(parser, _IDLE)
    add("command", nargs=argparse.REMAINDER)
    parser.set_defaults(main=_run)
    return run_command(parser, arguments)


def _add_elastic_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "elastic jobs", "Any of these makes a job elastic."
    ).add_argument
    add("--min-np", "--min-num-proc", type=int, help="the fewest ranks to go on with; default: -np")
    add("--max-np", "--max-num-proc", type=int, help="the most ranks; default: all the slots")
    add("--host-discovery-script", metavar="SCRIPT", help="prints a `host:slots` on each line")
    add("--slots", "--slots-per-host", type=int, help="for hosts that are named without slots")
    add("--reset-limit", type=int, help="how often the job may start again")
    add("--elastic-timeout", type=float, metavar="SECONDS", help="to wait for slots; default: 600")
    add("--blacklist-cooldown-range", nargs=2, help=argparse.SUPPRESS)


def _run(options: argparse.Namespace) -> int:
    if options.check_build:
        _print_build()
        return 0
    if options.blacklist_cooldown_range:
        options.idle_flags = [*options.idle_flags, "--blacklist-cooldown-range"]
    note_idle_flags("horovodrun", options)
    variables = {name: value for name in _VARIABLES.values() if (value := getattr(options, name))}
    if options.no_stall_check:
        variables["HOROVOD_STALL_CHECK_DISABLE"] = "1"
    hosts, flags = given_hosts(options.hosts, options.hostfile), split_flags(options.mpi_args)
    job = Launch(options.command, options.num_proc, hosts, variables, flags, tag_output=True)
    elastic = Elastic(*(getattr(options, name) for name in Elastic._fields))
    if elastic.wanted:
        return launch_elastic(job, elastic, options.verbose)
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
