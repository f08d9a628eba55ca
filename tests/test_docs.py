"""The docs' Python examples run, and their links lead somewhere."""

import re
import sys
from configparser import ConfigParser

import pytest
from launching import RINGCOLL, ROOT, output_of, run

PAGES = {path.name: path for path in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]}
EXAMPLES = {
    f"{name}-{number}": code
    for name, path in PAGES.items()
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", path.read_text(), re.S))
}


def cases():
    for example, code in EXAMPLES.items():
        is_slow = "jax" in code or "torch" in code
        yield pytest.param(example, 2, marks=[pytest.mark.slow] * is_slow)
        if example.startswith("tutorial"):
            yield pytest.param(example, 3, marks=pytest.mark.slow)


@pytest.mark.parametrize(("example", "ranks"), list(cases()))
def test_an_example_runs(example, ranks, tmp_path):
    code, launch = EXAMPLES[example], [*RINGCOLL, "run", "-n", str(ranks)]
    for library in ("jax", "torch"):
        if library in code:
            pytest.importorskip(library)
    (script := tmp_path / "example.py").write_text(code + "print('the end')\n")
    if tests := code.count("def test_"):
        job = run([*launch, sys.executable, "-m", "pytest", script])
        assert output_of(job).count(f" {tests} passed") == 1
    else:
        assert output_of(run([*launch, script])).count("the end\n") == ranks


def test_install_commands_need_only_a_clone():
    """ringcoll is on no package index."""
    setup = ConfigParser()
    setup.read(ROOT / "setup.cfg")
    text = "".join(path.read_text() for path in PAGES.values())
    commands = re.findall(r"pip install ([^`#\n]*)", text)
    assert commands and not any("ringcoll" in command for command in commands)
    extras = ",".join(re.findall(r'"\.\[(.*?)\]"', " ".join(commands))).split(",")
    assert set(extras) <= set(setup["options.extras_require"])


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\(([^)#]+)", PAGES[page].read_text())
    assert [target for target in targets if not (PAGES[page].parent / target).exists()] == []
