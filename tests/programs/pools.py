"""A script with its rank at the top, whose helper processes import it again."""

import multiprocessing
import subprocess
import sys

import ringcoll as rc


def ask(_=None):
    try:
        rc.barrier()
    except rc.RingError as error:
        return rc.rank(), rc.size(), "only the rank itself" in str(error)


def ask_pools():
    for method in ("spawn", "forkserver", "fork"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            yield pool.apply_async(ask).get(30)


early = list(ask_pools()) if __name__ == "__main__" and "child" not in sys.argv else []
if __name__ != "__main__" or "child" in sys.argv:
    RANK = rc.rank()
if "child" in sys.argv:
    print(ask())
elif __name__ == "__main__":
    expected = rc.rank(), rc.size(), True
    assert [*early, *ask_pools()] == [expected] * 6
    child = subprocess.check_output([sys.executable, __file__, "child"], text=True, timeout=30)
    assert child == f"{expected}\n"
    assert rc.allreduce(1) == rc.size()
    print("ok")
