"""The sections of compare.py that run on each MPI library. Each yields its tables."""

import io
import sys
from statistics import geometric_mean

from peers import HERE, MPI_PACKAGES, ROOT, UnavailableError, bench, python_of, reports, run
from speedups_plot import plot
from tables import Table, duel, number, ratio, times

from ringcoll._bench.cases import COLLECTIVES, DEFAULT_COLLECTIVES
from ringcoll._bench.report import size_text
from ringcoll._runtime.cores import usable_cores

KIB, MIB = 1 << 10, 1 << 20
SWEEPS = (
    *("Allreduce", "Reduce_scatter_block", "Allgather", "Allgatherv", "Alltoall", "Alltoallv"),
    *("allreduce", "allgather"),
)


def collectives(quick):
    flags = ["--samples", 1, "--max-bytes", "1M", "--factor", 256] if quick else ["--samples", 9]
    speedups = {name: {} for name in COLLECTIVES}  # [collective][peer][size]
    for peer in MPI_PACKAGES:
        try:
            rows = bench(peer, *flags, "--collectives", *COLLECTIVES)["rows"]
        except UnavailableError as error:
            print(f"skipping a peer: {error}", file=sys.stderr)
            continue
        for row in rows:
            by_size = speedups[row["collective"]].setdefault(peer, {})
            by_size[row["bytes"]] = row["mpi_us"] / row["time_us"]
    if not (peers := list(speedups["allreduce"])):
        raise UnavailableError("no MPI library installs here")
    plot(speedups, io.BytesIO() if quick else ROOT / "docs/compare.png")

    table, headline = [], []
    for name, by_peer in speedups.items():
        means = [times(geometric_mean(by_size.values())) for by_size in by_peer.values()]
        every = [(each, size, peer) for peer in peers for size, each in by_peer[peer].items()]
        least, size, peer = min(every)
        losses = f"{sum(each < 0.95 for each, _, _ in every)} of {len(every)}"
        table.append([f"`{name}`", *means, f"{times(least)} at {size_text(size)}, {peer}", losses])
        if name in DEFAULT_COLLECTIVES:
            headline.append([f"`{name}`", *means, times(least)])
    header = ["speed-up, geometric mean", *peers, "worst size"]
    yield Table("collectives", [*header, f"under {times(0.95)}"], table)
    yield Table("headline", header, headline, "README.md")


def everyday(quick):
    document = bench("Open MPI", "--everyday", "--samples", 1 if quick else 15)
    rows = [[row["call"], *duel(row["mpi_us"], row["time_us"])] for row in document["everyday"]]
    yield Table("everyday", ["call", "mpi4py, µs", "ringcoll, µs", "speed-up"], rows)
    pairs = {row["group"]: (row["few_ns"], row["many_ns"]) for row in document["groups"]}
    rows = [[title, *map(number, pair), ratio(*pair[::-1])] for title, pair in pairs.items()]
    yield Table("groups", ["time per tensor", "fewer, ns", "more, ns", "growth"], rows)


def mpi4py(quick):
    peers = "MPICH", "Open MPI"

    def on_each(*sweeps):
        program = [HERE / "fair.py", HERE / "mpi4py_cases.py", 1 if quick else 25, *sweeps]
        return [reports([python_of(peer), *program]) for peer in peers]

    rows = []
    for name in SWEEPS[:1] if quick else SWEEPS:
        rows.append(row := [f"`{name}`"])
        for found in on_each(name):
            gains = {int(key.split()[1]): s["MPI"] / s["ringcoll"] for key, s in found.items()}
            worst = min(gains, key=gains.get)
            row += (
                times(geometric_mean(gains.values())),
                f"{times(gains[worst])} at {size_text(worst)}",
            )
    header = [text for peer in peers for text in (peer, "worst size")]
    yield Table("mpi4py sizes", ["speed-up, geometric mean", *header], rows)

    by_peer = on_each()
    rows = [
        [title, *(number(each[title][rival] * 1e6) for each in by_peer for rival in each[title])]
        for title in by_peer[0]
    ]
    header = [text for peer in peers for text in (peer, "with the flag")]
    yield Table("mpi4py calls", ["µs", *header], rows)


def link(quick):
    sizes = [KIB, MIB] if quick else [KIB, 64 * KIB, 256 * KIB, MIB, 8 * MIB, 64 * MIB]
    header, rows = ["size"], [[size_text(size)] for size in sizes]
    for peer in ("MPICH", "Open MPI"):
        command = [python_of(peer), HERE / "fair.py", HERE / "allreduce_sizes.py", *sizes]
        found = reports([*command, "--samples", 1 if quick else 15], RINGCOLL_LINK="mpi")
        header += [f"{peer}, µs", "ringcoll, µs", "speed-up"]
        for row, seconds in zip(rows, found.values(), strict=True):
            row += duel(seconds["MPI"] * 1e6, seconds["ringcoll"] * 1e6)
    yield Table("link", header, rows)


def memory(quick):
    def cases(name, peer="MPICH"):
        program = [HERE / "memory_cases.py", name, 1 if quick else 25]
        return reports([python_of(peer), HERE / "fair.py", *program])

    rows = []
    for title, seconds in cases("single_copy").items():
        auto, *forced = (seconds[key] * 1e6 for key in ("auto", "always", "never"))
        rows.append([title, *map(number, (*forced, auto)), ratio(min(forced), auto)])
    header = ["call", "`always`, µs", "`never`, µs", "default, µs", "speed-up over the better"]
    yield Table("single copy", header, rows)

    rows = []
    for title, seconds in cases("near_memory").items():
        ours, add = seconds["allreduce"] * 1e6, seconds["add"] * 1e6
        rows.append([title, number(ours), number(add), ratio(ours, add)])
    yield Table("memory", ["8 MiB", "allreduce, µs", "local add, µs", "multiple"], rows)

    by_peer = [cases("per_host", peer) for peer in MPI_PACKAGES]
    rows = [
        [size, *(times(each[size]["MPI"] / each[size]["ringcoll"]) for each in by_peer)]
        for size in by_peer[0]
    ]
    yield Table("per host", ["all-gather's speed-up", *MPI_PACKAGES], rows)

    rows = []
    for peer in ("MPICH", "Open MPI"):
        found = cases("new_ring", peer)["new ring"]
        rows.append(
            [peer, *map(number, (found["MPI"] * 1e3, found["ringcoll"] * 1e3, found["KiB"]))]
        )
    header = ["`Split`, allreduce, `Free`", "mpi4py, ms", "ringcoll, ms", "a live ring, KiB"]
    yield Table("new ring", header, rows)


def network(quick):
    python, tools = python_of("MPICH"), ROOT / "scripts/tools"
    probe = [python, "-c", "import pretend_hosts; print(pretend_hosts.unavailable() or '')"]
    if reason := run(probe, capture=True, PYTHONPATH=f"{ROOT}:{tools}").strip():
        raise UnavailableError(reason)

    def timed(hosts, ranks, *arguments):
        layout = ["--hosts", hosts, "--ranks-per-host", ranks, "--megabits", 1000]
        program = [python, HERE / "allreduce_sizes.py", *arguments]
        program += ["--samples", 1 if quick else 5, "--sample-seconds", 0.1]
        return reports([python, tools / "pretend_hosts.py", *layout, "--", *program])

    found = timed(2, 1, *([KIB] if quick else [16, KIB, 16 * KIB, 64 * KIB, MIB, 16 * MIB]))
    rows = [
        [size_text(size), *duel(s["MPI"] * 1e6, s["ringcoll"] * 1e6)] for size, s in found.items()
    ]
    yield Table("two hosts", ["size", "MPICH, µs", "ringcoll, µs", "speed-up"], rows)

    small, large, rows = 64 * KIB, 16 * MIB, []
    for hosts, ranks in [(2, 2)] if quick else [(2, 2), (2, 4), (3, 2)]:
        found = timed(hosts, ranks, large, "--mpi-up-to", small)
        # Crowded jobs differ much, so this is the median of five by its speed-up.
        jobs = [timed(hosts, ranks, small)[small] for _ in range(1 if quick else 5)]
        found[small] = sorted(jobs, key=lambda s: s["MPI"] / s["ringcoll"])[len(jobs) // 2]
        bound = 2 * (hosts - 1) / hosts * large * 8 / 1e9 * 1e3
        ours = found[large]["ringcoll"] * 1e3
        rows.append(
            [
                f"{hosts} \N{MULTIPLICATION SIGN} {ranks}",
                f"{hosts * ranks} on {usable_cores():g}",
                *(number(bound), number(ours), f"{round(bound) / round(ours):.0%}"),
                *duel(found[small]["MPI"] * 1e3, found[small]["ringcoll"] * 1e3),
            ]
        )
    print("Where ranks outnumber cores they take turns, which lengthens every wait.")
    header = ["hosts \N{MULTIPLICATION SIGN} ranks", "ranks on cores"]
    header += ["16 MiB: bound, ms", "ringcoll, ms", "share of the bound"]
    yield Table("network", [*header, "64 KiB: MPICH, ms", "ringcoll, ms", "speed-up"], rows)


def exact(quick):
    found = reports([sys.executable, HERE / "fair.py", HERE / "exact_cases.py", 3 if quick else 21])
    micros = {title: (s["plain"] * 1e6, s["exact"] * 1e6) for title, s in found.items()}
    rows = [[title, *map(number, pair), ratio(*pair[::-1])] for title, pair in micros.items()]
    header = ["case", "plain, µs", "exact, µs", "exact over plain"]
    yield Table("exact", header, rows, "docs/exact.md")
