"""A program under the launcher sees what it would under plain Python."""

import py_compile
import sys
import zipfile

import pytest
from launching import run
from live_job import side_by_side

from ringcoll._launch import runner

PROGRAM = """
import atexit, sys
spec = __spec__ and (__spec__.name, __spec__.origin)
print(sorted(globals()), globals().get("__file__"), spec, __package__, type(__loader__))
print(sys.argv, sys.path, type(__builtins__))
atexit.register(lambda: print(vars(sys.modules["__main__"]) is globals()))
def fail():
    raise KeyError(1)
fail()
"""
WAYS = [
    *(["source/train.py"], ["./link.py"], ["source"], ["."], ["app.zip"], ["train.pyc"]),
    *(["-m", "source.train"], ["-m", "source"], ["-c", PROGRAM]),
    *(["absent.py"], ["-m", "absent"], ["bad.py"], ["-c", "raise SystemExit('why')"]),
]


@pytest.fixture
def programs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "source").mkdir()
    for name in ("source/train.py", "source/__main__.py", "__main__.py"):
        (tmp_path / name).write_text(PROGRAM)
    (tmp_path / "link.py").symlink_to("source/train.py")
    (tmp_path / "bad.py").write_text("x = = 1\n")
    py_compile.compile("source/train.py", "train.pyc")
    with zipfile.ZipFile("app.zip", "w") as archive:
        archive.writestr("__main__.py", PROGRAM)


def assert_as_python(flags, between, words):
    plain, ours = (
        run([sys.executable, *flags, *middle, *words, "-m", "a b"]) for middle in ([], between)
    )
    assert (ours.returncode, ours.stdout) == (plain.returncode, plain.stdout), words
    assert ours.stderr == plain.stderr


@pytest.mark.parametrize(
    ("flags", "between"),
    [
        ([], [runner.__file__]),
        (["-P"], [runner.__file__]),
        pytest.param([], ["-m", "ringcoll.mpi4py"], marks=pytest.mark.slow),
        pytest.param([], [runner.__file__, "-m", "ringcoll.mpi4py"], marks=pytest.mark.slow),
    ],
    ids=["launcher", "safe path", "mpi4py", "both"],
)
def test_each_way_to_name_a_program(programs, flags, between):
    side_by_side(assert_as_python, *((flags, between, words) for words in WAYS))
