"""mypy on users' programs, and the overloads against the functions that they stand for."""

import ast
import inspect
import re
import shutil
import sys
from pathlib import Path

import pytest
from launching import ROOT, run

import ringcoll as rc


@pytest.mark.parametrize("name", ["core", pytest.param("torch", marks=pytest.mark.slow)])
def test_mypy_finds_the_planted_mistakes_and_no_others(name, tmp_path, monkeypatch):
    if name == "torch":
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    # On PYTHONPATH they count as installed, so mypy insists on their py.typed.
    for package in (Path(rc.__file__).parent, ROOT / "dropin/horovod", ROOT / "dropin/popdist"):
        shutil.copytree(package, Path("installed", package.name))
    program = (ROOT / f"tests/programs/typed_{name}.py").read_text()
    Path("program.py").write_text(program)
    Path("mypy.ini").write_text(
        "[mypy]\n" + "[mypy-torch.*]\nfollow_imports=skip" * (name == "core")
    )
    command = sys.executable, "-m", "mypy", "--strict", "program.py"
    job = run(command, timeout=300, PYTHONPATH=str(tmp_path / "installed"))
    found = re.findall(r"^program.py:(\d+): error: .*\[(.*)\]$", job.stdout, re.M)
    planted = [
        (str(number), line.partition("# mistake: ")[2])
        for number, line in enumerate(program.splitlines(), 1)
        if "# mistake: " in line
    ]
    assert planted and set(found) == set(planted), job.stdout + job.stderr


def test_the_stub_has_every_name_and_parameter():
    tree = ast.parse((ROOT / "ringcoll/__init__.pyi").read_text())
    options, names = {}, set()
    for node in tree.body:
        if isinstance(node, ast.ImportFrom):
            names |= {alias.asname for alias in node.names if alias.asname}
        elif isinstance(node, ast.ClassDef):
            own = {each.target.id for each in node.body if isinstance(each, ast.AnnAssign)}
            options[node.name] = own | options.get(node.bases[0].id, set())
        elif isinstance(node, ast.FunctionDef) and (names.add(node.name) or node.name != "submit"):
            real = inspect.signature(getattr(rc, node.name)).parameters.values()
            keywords = {each.arg for each in node.args.kwonlyargs}
            keywords |= options[node.args.kwarg.annotation.slice.id]
            positional = [each.name for each in real if each.kind != each.KEYWORD_ONLY]
            assert [each.arg for each in node.args.args] == positional
            assert keywords == {each.name for each in real} - set(positional), node.name
    assert names == set(rc.__all__)
