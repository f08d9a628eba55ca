"""How the ranks of `Ring.from_store` find each other, and what they say when they cannot."""

import ctypes
import os
import pickle
import shutil
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
from launching import ROOT, output_of, run
from processes import KILLED, Child, outcomes

import ringcoll as rc
from ringcoll._settings import Settings
from ringcoll._transport import shared_files, topology
from ringcoll._transport.store.boards import board_in
from ringcoll._transport.store.entries import parse

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
NOBODY = 65534


def add_ranks(store, rank, size=3, term=None, **settings):
    with rc.Ring.from_store(store, rank, size, **{"timeout": 30} | settings) as ring:
        return rc.allreduce(rank if term is None else term, comm=ring)


def board_of(store):
    return board_in(store, Settings())


def entries_in(store):
    return parse(board_of(store).lines())


def wait_for_entries(store, count):
    deadline = time.monotonic() + 30
    while len(entries_in(store)) < count:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def assert_errors(found, kind, ranks, text):
    assert [(isinstance(e, kind) and e.ranks) or e for e in found] == [ranks] * len(found)
    assert all(text in str(error) for error in found), found


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_the_example_loads_neither_mpi_nor_torch(method, tmp_path):
    for name in ("torch", "mpi4py/MPI", "mpi4py/__init__"):
        (path := tmp_path / f"{name}.py").parent.mkdir(exist_ok=True)
        path.write_text("" if "__init__" in name else "raise SystemExit(__name__)")
    example = [sys.executable, ROOT / "scripts/examples/without_launcher.py", method]
    assert output_of(run(example, PYTHONPATH=str(tmp_path))) == "3 processes, total 6.0\n"


@pytest.mark.parametrize("size", [1, 2, 5])
def test_rings_use_one_store_in_turn_and_leave_nothing(store, size):
    def rank_main(rank):
        return [add_ranks(store(), rank, size, turn) for turn in range(20)]

    assert outcomes(rank_main, range(size)) == [[turn * size for turn in range(20)]] * size
    assert board_of(store()).lines() == []
    assert not isinstance(store(), Path) or not os.listdir(store())


def test_a_crashed_job_is_no_part_of_the_next(store):
    crashed = [Child(lambda rank: add_ranks(store(), rank, 4, 100), rank) for rank in range(3)]
    wait_for_entries(store(), 3)
    for signal in (19, 9):  # stopped first, so that none can see the others die
        for child in crashed:
            os.kill(child.process.pid, signal)
    time.sleep(0.1)  # and nobody has waited for them
    assert outcomes(lambda rank: add_ranks(store(), rank, 4), range(4)) == [6] * 4
    assert [child.outcome() for child in crashed] == [KILLED] * 3
    assert not entries_in(store())


def test_a_running_job_is_no_part_of_the_next(tmp_path):
    def first_job(rank):
        with rc.Ring.from_store(tmp_path / "store", rank, 2) as ring:
            (tmp_path / f"running {rank}").touch()
            while not (tmp_path / "over").exists():
                time.sleep(0.01)
            return rc.allreduce(100, comm=ring)

    first = [Child(first_job, rank) for rank in range(2)]
    while len(list(tmp_path.glob("running*"))) < 2:
        time.sleep(0.01)
    assert outcomes(lambda rank: add_ranks(tmp_path / "store", rank, 2), range(2)) == [1, 1]
    (tmp_path / "over").touch()
    assert [child.outcome() for child in first] == [200, 200]


@pytest.mark.parametrize("missing", [0, 2])
def test_a_rank_that_never_arrives(store, missing):
    def rank_main(rank):
        return add_ranks(store(), rank, 4, timeout=1 if rank == 3 else 30)

    found = outcomes(rank_main, {0, 1, 2, 3} - {missing})
    assert_errors(found, rc.RingTimeoutError, [missing], f"rank {missing} has not arrived")
    assert not entries_in(store())


def test_those_that_timed_out_can_go_on_at_once_without_it(store):
    def rank_main(rank):
        with pytest.raises(rc.RingTimeoutError):
            add_ranks(store(), rank, 4, timeout=1)
        return add_ranks(store(), rank, 3)

    assert outcomes(rank_main, range(3)) == [3] * 3


def test_a_rank_that_is_killed_while_it_waits(store):
    children = [Child(lambda rank: add_ranks(store(), rank, 4), rank) for rank in range(3)]
    wait_for_entries(store(), 3)
    time.sleep(0.5)
    children[1].process.kill()
    assert_errors([child.outcome() for child in children[::2]], rc.PeerError, [1], "1 has died")


@pytest.mark.parametrize("ranks", [(0, 0), (1, 1), (0, 1, 1)], ids=str)
def test_two_ranks_with_one_number(store, ranks):
    found = outcomes(lambda rank: add_ranks(store(), rank, len(ranks)), ranks)
    assert_errors(found, rc.MismatchError, [ranks[-1]], f"has come as rank {ranks[-1]}")


@pytest.mark.parametrize("sizes", [(3, 2, 3), (3, 5, 3)], ids=str)
def test_sizes_that_differ(store, sizes):
    found = outcomes(lambda rank: add_ranks(store(), rank, sizes[rank], timeout=2), range(3))
    text = f"rank 1 gave size {sizes[1]}, but ranks 0, 2 gave size 3"
    assert_errors(found, rc.MismatchError, [1], text)


def test_settings_are_those_of_ring(tmp_path):
    found = outcomes(lambda r: add_ranks(tmp_path, r, segment_bytes=64 << (r == 1)), range(3))
    assert_errors(found, rc.MismatchError, [1], "set segment_bytes")
    found = outcomes(lambda r: add_ranks(tmp_path, r, levels="flat" if r else "tall"), range(3))
    assert isinstance(found[0], ValueError)
    assert_errors(found[1:], rc.PeerError, [0], "levels must be auto or flat")
    for error in outcomes(lambda rank: add_ranks(tmp_path, rank, link="mpi"), range(3)):
        assert "without MPI needs shared memory, but link (RINGCOLL_LINK) is mpi" in str(error)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"rank": 2}, ValueError, "rank must be from 0 to 1, not 2"),
        ({"rank": "0"}, TypeError, "rank"),
        ({"size": 0}, ValueError, "size must be from 1 to 100,000"),
        ({"size": 10**12}, ValueError, "size must be from 1 to 100,000"),
        ({"store": {}}, TypeError, "`append` and `compare_set`"),
        ({"store": ""}, ValueError, "a folder's path"),
        ({"store": "tcp://127.0.0.1:1"}, ValueError, "a folder's path"),
        ({"store": __file__}, NotADirectoryError, "test_meeting.py"),
        ({"timeuot": 3}, TypeError, "timeuot"),
    ],
)
def test_bad_arguments(arguments, error, text, tmp_path):
    with pytest.raises(error, match=text):
        rc.Ring.from_store(**{"store": tmp_path, "rank": 0, "size": 2} | arguments)


def move_to_another_host():
    socket.gethostname = lambda: "elsewhere"
    topology.surroundings.cache_clear()


def test_ranks_on_two_hosts_all_hear_to_use_mpi_and_the_store_still_works(store):
    def rank_main(rank):
        if rank == 2:
            move_to_another_host()
        for _ in range(3):
            with pytest.raises(rc.RingError, match="MPI launcher") as raised:
                add_ranks(store(), rank)
        return raised.value

    assert_errors(outcomes(rank_main, range(3)), rc.RingError, [2], "is not that of rank 2")
    assert outcomes(lambda rank: add_ranks(store(), rank), range(3)) == [3] * 3


def test_an_entry_that_was_left_on_another_host_is_not_taken_for_a_rank(store):
    crashed = Child(lambda: (move_to_another_host(), add_ranks(store(), 2)))
    wait_for_entries(store(), 1)
    crashed.process.kill()
    found = outcomes(lambda rank: add_ranks(store(), rank, timeout=1), range(2))
    assert_errors(found, rc.RingTimeoutError, [2], "rank 2 has not arrived")
    assert outcomes(lambda rank: add_ranks(store(), rank), range(3)) == [3] * 3
    assert crashed.outcome() == KILLED and not entries_in(store())


def test_with_no_extension_all_hear_to_use_mpi(tmp_path):
    code = f"import ringcoll as rc; rc.Ring.from_store({str(tmp_path)!r}, 1, 2)"
    first = Child(add_ranks, tmp_path, 0, 2)
    job = run([sys.executable, "-c", code], PYTHONPATH=str(ROOT / "tests/without_extension"))
    assert_errors([first.outcome()], rc.RingError, [1], "the C extension is not installed. Use")
    assert "the C extension is not installed. Use an MPI launcher" in job.stderr


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_whatever_a_store_holds_is_neither_unpickled_nor_written_to(tmp_path):
    dist = pytest.importorskip("torch.distributed")
    store = lambda: dist.FileStore(str(tmp_path / "store"), -1)  # noqa: E731
    waiting = Child(lambda: add_ranks(store(), 0))
    wait_for_entries(store(), 1)
    (real,) = entries_in(store())
    with open(tmp_path / "data", "w") as data:
        address = real.address._replace(pid=os.getpid(), descriptor=data.fileno())
        board_of(store()).add(real._replace(address=address, rank=1).line("0"))
        for protocol in (0, 5):
            junk = pickle.dumps(Touches(tmp_path / "unpickled"), protocol)
            store().append("ringcoll.", junk)
        assert outcomes(lambda rank: add_ranks(store(), rank), (1, 2)) == [3, 3]
    assert waiting.outcome() == 3
    assert not (tmp_path / "unpickled").exists() and not (tmp_path / "data").read_text()


def become_nobody(dumpable=True):
    os.setgid(NOBODY)
    os.setuid(NOBODY)
    ctypes.CDLL(None).prctl(4, int(dumpable))  # PR_SET_DUMPABLE, as after an exec


@pytest.fixture
def public_folder():
    os.chmod(folder := tempfile.mkdtemp(), 0o1777)
    yield Path(folder)
    shutil.rmtree(folder)


@needs_root
def test_another_user_can_neither_join_nor_read(public_folder):
    def open_each_file(pid):
        become_nobody()
        for number in range(100):
            with pytest.raises(PermissionError):
                os.open(f"/proc/{pid}/fd/{number}", os.O_RDONLY)
        return add_ranks(public_folder, 1, 2)

    owner = Child(add_ranks, public_folder, 0, 2)
    wait_for_entries(public_folder, 1)
    found = [Child(open_each_file, owner.process.pid).outcome(), owner.outcome()]
    assert_errors(found, rc.RingError, [1], "container or user")


@needs_root
@pytest.mark.parametrize("dumpable", [True, False])
def test_ranks_that_are_not_root(public_folder, dumpable):
    def rank_main(rank):
        become_nobody(dumpable)
        return add_ranks(public_folder, rank)

    found = outcomes(rank_main, range(3))
    if dumpable:
        assert found == [3] * 3
    else:
        assert_errors(found, rc.RingError, [0, 1, 2], "after a change of user")


def test_a_store_that_stops_answering_or_goes(tmp_path):
    dist = pytest.importorskip("torch.distributed")

    def serve():
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        (tmp_path / f"{store.port}").touch()
        time.sleep(60)

    def join(server, number):
        while not (ports := os.listdir(tmp_path)):
            time.sleep(0.01)
        store = dist.TCPStore("127.0.0.1", int(ports[0]))
        os.kill(server, number)
        time.sleep(0.1)
        (tmp_path / ports[0]).unlink()
        return add_ranks(store, 0, timeout=1)

    for number, text in ((19, "store has not answered for 1 s"), (9, "the store failed")):
        server = Child(serve).process
        error = Child(join, server.pid, number).outcome()
        server.kill()
        assert isinstance(error, rc.RingError) and text in str(error)


def test_a_rank_that_dies_as_the_memory_is_shared_is_the_one_named(tmp_path):
    def rank_main(rank):
        raise_failures = shared_files.raise_failures

        def after_the_addresses(answers):
            time.sleep(0.5) if rank else threading.Timer(0.1, os.kill, (os.getpid(), 9)).start()
            shared_files.raise_failures = raise_failures
            return raise_failures(answers)

        shared_files.raise_failures = after_the_addresses
        return add_ranks(tmp_path, rank)

    assert_errors(outcomes(rank_main, range(3))[1:], rc.PeerError, [0], "rank 0 has died")
