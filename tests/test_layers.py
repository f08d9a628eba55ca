"""No import points up the layers that docs/architecture.md describes."""

import ast

import pytest
from launching import ROOT

LAYERS = [
    {"_errors", "_settings", "_elements", "_ops", "_schedule", "_caller", "_alias", "_autograd"},
    {"_link", "_kernels", "_native", "_runtime"},
    {"_plan"},
    {"_collectives", "_arrays"},
    {"__init__", "_api", "_ring"},
    {"_launch", "_bench", "_cli", "__main__"},
    {"horovod", "popdist", "torch"},
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names}


def imports_of(part):
    package = ROOT / "ringcoll"
    for path in [*package.glob(f"{part}.py"), *package.glob(f"{part}/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                yield from ([*node.module.split("."), alias.name] for alias in node.names)


def parts_used_by(part):
    inner = (words[1:2] for words in imports_of(part) if words[0] == "ringcoll")
    return {word[0] if word and word[0] in LEVELS else "__init__" for word in inner}


def test_every_part_has_a_layer():
    package = ROOT / "ringcoll"
    modules, folders = package.glob("*.py*"), package.glob("*/__init__.py")
    assert {path.stem for path in modules} | {path.parent.name for path in folders} == set(LEVELS)


@pytest.mark.parametrize("part", LEVELS)
def test_no_import_points_up(part):
    assert not {used for used in parts_used_by(part) if LEVELS[used] > LEVELS[part]}


def test_plans_know_nothing_of_mpi():
    assert not {"_link", "_kernels"} & parts_used_by("_plan")
    assert "mpi4py" not in {words[0] for words in imports_of("_plan")}


def test_the_torch_front_ends_stand_apart():
    assert "horovod" not in parts_used_by("torch") and "torch" not in parts_used_by("horovod")
