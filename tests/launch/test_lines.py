import pytest

from ringcoll._launch.lines import Lines, Stream


# A step is a rank's digit and what it writes, or the seconds that pass.
@pytest.mark.parametrize(
    ("steps", "shown", "in_the_end"),
    [
        (["0a", "1b\n", "0c\n"], "1:b\n0:ac\n", ""),
        (["0a", 0.2], "0:a", "\n"),
        (["0a", 0.2, "1b\n", "2c", 1, "0d\ne"], "0:ad\n1:b\n2:c", "\n0:e\n"),
        (["0a", 0.2, "1b\n", 3, "0c\n"], "0:a\n1:b\n0:c\n", ""),
        (["0a", 0.2, "1b\n", 3, "0\n"], "0:a\n1:b\n", ""),
        (["0a", "1b", 3], "0:a\n1:b", "\n"),
        (["0a\r", 0.2, "0\nb\rc\n"], "0:a\r\n0:b\r0:c\n", ""),
        (["0a\r", 0.2, "1b\r", 0.2, "2c\n"], "0:a\r\r1:b\r\n2:c\n", ""),
    ],
)
def test_how_lines_are_merged(steps, shown, in_the_end):
    file = bytearray()
    lines = Lines(file.extend)
    for step in steps:
        if isinstance(step, str):
            lines.add(Stream(int(step[0]), "stdout", f"{step[0]}:".encode()), step[1:].encode())
        lines.advance(0 if isinstance(step, str) else step)
    assert file.decode() == shown
    lines.finish()
    assert file.decode() == shown + in_the_end
