"""Runs ringcoll and its peers in turn, and writes the tables and the plot into the docs.

make compare [ARGS="sizes crowded horovod torch"]
"""

import re
import sys
from collections import defaultdict
from statistics import geometric_mean, median

from peers import MPI_PACKAGES, ROOT, measure

from ringcoll._bench.report import plot, size_text

COLLECTIVES = ("allreduce", "reduce_scatter", "all_gather")


def write_table(page, name, header, rows):
    """Replace what stands between the page's two markers for `name`."""
    lines = [header, ["---"] + ["--:"] * (len(header) - 1), *rows]
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    print(table)
    path, marker = ROOT / page, f"<!-- {name} -->\n"
    text, found = re.subn(
        f"{marker}.*?{marker}", lambda _: marker + table + marker, path.read_text(), flags=re.S
    )
    assert found, f"{page} has no markers for {name}"
    path.write_text(text)


def micros(seconds):
    return f"{seconds * 1e6:,.0f}" if seconds >= 1e-4 else f"{seconds * 1e6:.3g}"


def times(ratio):
    return f"{ratio:.2f}x".replace("x", "\N{MULTIPLICATION SIGN}")


def sizes():
    runs = defaultdict(dict)  # [collective, size][peer]
    for peer in (*MPI_PACKAGES, "Gloo", "Horovod"):
        kind = "mpi" if peer in MPI_PACKAGES else peer.lower()
        for title, seconds in measure(peer, 2, "sweep_peer.py", kind, 256 << 20, *COLLECTIVES):
            runs[tuple(title)][peer] = seconds
    panels, ratios = defaultdict(lambda: defaultdict(list)), defaultdict(dict)
    rows = defaultdict(list)
    for (collective, size), by_peer in runs.items():
        ours = median(each["ringcoll"] for each in by_peer.values() if "ringcoll" in each)
        # Only times from one run are comparable, so take the worst of the per-run ratios.
        ratio, rival = min((s["peer"] / s.get("ringcoll", ours), p) for p, s in by_peer.items())
        ratios[collective][size] = ratio
        seconds = {"ringcoll": ours} | {peer: each["peer"] for peer, each in by_peer.items()}
        rows[collective].append(
            [size_text(size), *map(micros, seconds.values()), times(ratio), rival]
        )
        for label, each in seconds.items():
            panels[collective][label].append((size, each * 1e6))
    for collective in COLLECTIVES:
        header = ["size", *panels[collective], "speed-up", "over"]
        write_table("docs/performance.md", collective, header, rows[collective])
    plot(panels, "float32 Sum on 2 ranks", str(ROOT / "docs/compare.png"))
    headline = []
    for collective, by_size in ratios.items():
        losses = [
            f"{size_text(size)} ({times(ratio)})" for size, ratio in by_size.items() if ratio < 1
        ]
        figures = (
            by_size[16],
            by_size[1 << 20],
            by_size[256 << 20],
            geometric_mean(by_size.values()),
        )
        headline.append([f"`{collective}`", *map(times, figures), ", ".join(losses) or "none"])
    header = ["speed-up", "16 B", "1 MiB", "256 MiB", "geometric mean", "sizes where a peer wins"]
    write_table("README.md", "headline", header, headline)


def crowded():
    rows = []
    for ranks in (4, 8):
        for peer in ("MPICH", "Open MPI"):
            reports = measure(peer, ranks, "sweep_peer.py", "mpi", 64 << 20, "allreduce")
            if ratios := [seconds["peer"] / seconds["ringcoll"] for _, seconds in reports]:
                figures = geometric_mean(ratios), min(ratios), max(ratios)
                rows.append([f"{ranks} ranks, {peer}", *map(times, figures)])
    write_table(
        "docs/performance.md", "crowded", ["speed-up", "geometric mean", "least", "most"], rows
    )


def write_duel(page, peer, seconds):
    rows = [
        [title, micros(each[peer]), micros(each["ringcoll"]), times(each[peer] / each["ringcoll"])]
        for title, each in seconds.items()
        if peer in each
    ]
    if rows:
        write_table(page, "speed", ["case", f"{peer}, µs", "ringcoll, µs", "speed-up"], rows)


def horovod():
    samples = defaultdict(lambda: defaultdict(list))
    for peer in ("Horovod", "ringcoll") * 3:
        for title, seconds in measure(peer, 2, "horovod_cases.py"):
            samples[title][peer].append(seconds["time"] - seconds.get("less", 0))
    medians = {title: {p: median(s) for p, s in each.items()} for title, each in samples.items()}
    write_duel("docs/horovod.md", "Horovod", medians)


def torch():
    write_duel("docs/torch.md", "Gloo", dict(measure("Gloo", 2, "torch_cases.py")))


if __name__ == "__main__":
    for section in (sizes, crowded, horovod, torch):
        if section.__name__ in sys.argv or len(sys.argv) == 1:
            section()
