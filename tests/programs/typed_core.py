"""A user's program, for mypy. It must find each marked mistake, and nothing else."""

from concurrent.futures import Future
from typing import Any, assert_type

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import ringcoll as rc

Floats = NDArray[np.float32]


def right(x: Floats, anything: NDArray[Any], maybe: Floats | None, flag: bool) -> None:
    row = MPI.COMM_WORLD.Split(0)
    with rc.Ring(row, timeout=5) as ring:
        assert_type(rc.allreduce(x, comm=ring), Floats)
    assert_type(rc.allreduce(x, op=MPI.MAX, comm=row, name="peak"), Floats)
    assert_type(rc.allreduce(x, op=np.logaddexp, out=maybe), Floats)
    assert_type(rc.allreduce(1.5), float)
    assert_type(rc.allreduce(flag), int)
    assert_type(rc.allreduce(3, op=rc.Max), int)
    assert_type(rc.allreduce(3, op=rc.Average), float)
    assert_type(rc.allreduce(3, op="mean"), float)
    assert_type(rc.allreduce(np.float32(1)), np.float32)
    assert_type(rc.allreduce([1, 2]), NDArray[Any])
    assert_type(rc.allreduce([1, 2], out=x), Floats)
    assert_type(rc.scan(3, exclusive=True), int)
    assert_type(rc.reduce(x, 1), Floats | None)
    assert_type(rc.reduce(1.5), float | None)
    assert_type(rc.gather(x, axis=1), Floats | None)
    assert_type(rc.reduce_scatter(x, -1, sizes="balanced"), Floats)
    assert_type(rc.all_gather(1.5), NDArray[Any])
    assert_type(rc.all_gather(x, return_sizes=True), tuple[Floats, list[int]])
    assert_type(rc.all_to_all(x, sizes=[1, 2], concat_axis=1), Floats)
    assert_type(rc.broadcast("text"), str)
    assert_type(rc.scatter(None, out=x), Floats)
    assert_type(rc.grouped_allreduce({"x": x}), dict[str, Floats])
    assert_type(rc.grouped_all_gather([x, x]), list[Floats])
    assert_type(rc.submit(rc.allreduce, x, op=rc.Average, comm=row), Future[Floats])
    assert_type(rc.submit(rc.reduce, 1.5), Future[float | None])
    assert_type(rc.submit(rc.barrier), Future[None])
    assert_type(rc.stats(row).calls + rc.rank(row) + rc.size(), int)
    value, index = rc.allreduce((1.5, 7), op=MPI.MINLOC)
    print(value, index, rc.broadcast(maybe).sum(), rc.scatter(maybe, sizes=np.array([1, 2])))
    rc.all_gather(anything, return_sizes=flag)
    rc.reset(row)


def wrong(x: Floats, anything: NDArray[Any]) -> None:
    rc.allreduce(x).upper()  # mistake: attr-defined
    rc.allreduce(anything).upper()  # mistake: attr-defined
    rc.allreduce(1.5).sum()  # mistake: attr-defined
    rc.reduce(x).sum()  # mistake: union-attr
    rc.gather(x).sum()  # mistake: union-attr
    rc.submit(rc.allreduce, x).sum()  # mistake: attr-defined
    rc.submit(rc.allreduce, 1.5).result().sum()  # mistake: attr-defined
    rc.submit(rc.barrier, root=1)  # mistake: call-arg
    rc.all_gather(x, return_sizes=True).sum()  # mistake: attr-defined
    rc.allreduce(x, axis=1)  # mistake: call-overload
    rc.allreduce(x, comm="world")  # mistake: call-overload
    rc.allreduce({"x": x})  # mistake: call-overload
    rc.reduce_scatter(x, sizes="even")  # mistake: arg-type
    range(rc.allreduce(3, op=rc.Average))  # mistake: call-overload
    rc.all_reduce(x)  # mistake: attr-defined
