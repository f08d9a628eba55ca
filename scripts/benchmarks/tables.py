"""Tables, written between a page's two markers of the same name."""

import re
from typing import NamedTuple

from peers import ROOT


class Table(NamedTuple):
    marker: str
    header: list[str]
    rows: list[list[str]]
    page: str = "docs/performance.md"

    def text(self):
        lines = [self.header, ["---"] + ["--:"] * (len(self.header) - 1), *self.rows]
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)

    def write(self):
        path, marker = ROOT / self.page, f"<!-- {self.marker} -->\n"
        text, found = re.subn(
            f"{marker}.*?{marker}",
            lambda _: marker + self.text() + marker,
            path.read_text(),
            flags=re.S,
        )
        assert found, f"{self.page} has no markers for {self.marker}"
        path.write_text(text)


def number(value):
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def times(ratio):
    return f"{ratio:.2f}\N{MULTIPLICATION SIGN}"


def ratio(numerator, denominator):
    """Of the two numbers as they are printed."""
    above, below = (float(number(each).replace(",", "")) for each in (numerator, denominator))
    return times(above / below)


def duel(theirs, ours):
    """The cells for a peer's time, ringcoll's and the speed-up."""
    return [number(theirs), number(ours), ratio(theirs, ours)]
