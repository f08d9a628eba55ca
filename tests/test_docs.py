"""The docs' Python examples run, and their links lead somewhere."""

import re

import pytest
from launching import RINGCOLL, ROOT, output_of, run

PAGES = {path.name: path for path in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]}
EXAMPLES = {
    f"{name}-{number}": code
    for name, path in PAGES.items()
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", path.read_text(), re.S))
}


def marked(example):
    is_slow = "jax" in EXAMPLES[example] or "torch" in EXAMPLES[example]
    return pytest.param(example, marks=[pytest.mark.slow] * is_slow)


@pytest.mark.parametrize("example", list(map(marked, EXAMPLES)))
def test_an_example_runs_on_two_ranks(example, tmp_path):
    for library in ("jax", "torch"):
        if library in EXAMPLES[example]:
            pytest.importorskip(library)
    (script := tmp_path / "example.py").write_text(EXAMPLES[example] + "print('the end')\n")
    assert output_of(run([*RINGCOLL, "run", "-n", "2", script])).count("the end\n") == 2


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\(([^)#]+)", PAGES[page].read_text())
    assert [target for target in targets if not (PAGES[page].parent / target).exists()] == []
