"""The collectives on buffers. csrc/py_mpi4py.c is the twin for exact arrays."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NamedTuple

import numpy as np

from ringcoll._front import Array, Collective, Function, Op, core_of, resolve_op
from ringcoll.mpi4py._buffers import Message, is_in_place, read_blocks, read_counts, read_vector
from ringcoll.mpi4py._originals import by_mpi
from ringcoll.mpi4py._ring import OTHER_OP, Form, ForMpi, barrier_for, connect, mpi, stand_in

# The kinds of dtype that MPI defines each op for. It is faster at logical ops on integers.
_KINDS = {"SUM PROD": "iufc", "MIN MAX": "iuf", "BAND BOR BXOR": "iu", "LAND LOR LXOR": "b"}
OPS: dict[int, tuple[Op, str]] = {
    op.handle: (resolve_op(op), kinds)
    for names, kinds in _KINDS.items()
    for op in map(partial(getattr, mpi), names.split())
}
# Where `Reduce_scatter` is given no counts, the ranks first tell each other theirs.
COUNTING = stand_in("Reduce_scatter", Collective.ALL_GATHER)


class Transfer(NamedTuple):
    """What the ring is given. With no `out`, its result is then copied into `blocks`."""

    x: Any
    out: Array | None
    options: dict[str, Any]
    blocks: tuple[Array, ...] = ()


def _barrier(comm: Any) -> Transfer:
    return Transfer((), None, {})


def _allreduce(comm: Any, sendbuf: Any, recvbuf: Any, op: Any = mpi.SUM) -> Transfer:
    x, out, ring_op = _terms(sendbuf, recvbuf, op, 1)
    _check_count(len(x), len(out), "recvbuf")
    return Transfer(x, out, {"op": ring_op})


def _reduce_scatter_block(comm: Any, sendbuf: Any, recvbuf: Any, op: Any = mpi.SUM) -> Transfer:
    if is_in_place(sendbuf) and isinstance(sendbuf, list | tuple):
        raise ForMpi("IN_PLACE in a list, with which recvbuf is only the first block")
    x, out, ring_op = _terms(sendbuf, recvbuf, op, comm.size)
    if x is out:
        return Transfer(x, None, {"op": ring_op}, (x[: len(x) // comm.size],))
    _check_count(len(x) // comm.size, len(out), "recvbuf", "each block of sendbuf")
    return Transfer(x, out, {"op": ring_op})


def _reduce_scatter(
    comm: Any, sendbuf: Any, recvbuf: Any, recvcounts: Any = None, op: Any = mpi.SUM
) -> Transfer:
    x, out, ring_op = _terms(sendbuf, recvbuf, op, 1)
    if recvcounts is None and x is not out:
        return Transfer(x, out, {"op": ring_op, "sizes": None})
    if recvcounts is None:
        raise TypeError("Reduce_scatter needs recvcounts with MPI.IN_PLACE")
    sizes = read_counts(recvcounts, comm.size)
    _check_count(len(x), sum(sizes), "recvcounts", "recvbuf" if x is out else "sendbuf")
    if x is out:
        return Transfer(x, None, {"op": ring_op, "sizes": sizes}, (x[: sizes[comm.rank]],))
    _check_count(len(out), sizes[comm.rank], f"recvcounts[{comm.rank}]", "recvbuf")
    return Transfer(x, out, {"op": ring_op, "sizes": sizes})


def _terms(sendbuf: Any, recvbuf: Any, op: Any, blocks: int) -> tuple[Array, Array, Op]:
    """In place, the two arrays are one."""
    if not isinstance(op, mpi.Op):
        raise TypeError(f"op must be an MPI.Op, not {op!r}")
    in_place = is_in_place(sendbuf)
    receive = read_blocks(recvbuf, blocks if in_place else 1, True)
    send = receive if in_place else read_blocks(sendbuf, blocks, False)
    if send.dtype != receive.dtype:
        raise ValueError(f"sendbuf holds {send.dtype}, but recvbuf holds {receive.dtype}")
    if op.handle not in OPS:
        raise ForMpi(OTHER_OP)
    ring_op, kinds = OPS[op.handle]
    if send.dtype.kind not in kinds:
        raise ForMpi(f"{ring_op} on {send.dtype}")
    out = receive.joined().view(receive.dtype)
    return out if in_place else send.joined().view(send.dtype), out, ring_op


def _check_count(count: int, due: int, other: str, own: str = "sendbuf") -> None:
    if count != due:
        raise ValueError(f"the count of {own} is {count}, but that of {other} is {due}")


Reader = Callable[[Any, int, bool], Message]


def _allgather(read: Reader, comm: Any, sendbuf: Any, recvbuf: Any) -> Transfer:
    receive = read(recvbuf, comm.size, True)
    if is_in_place(sendbuf):
        return _exchange(receive.blocks()[comm.rank], receive)
    return _exchange(read_blocks(sendbuf, 1, False).joined(), receive)


def _alltoall(read: Reader, comm: Any, sendbuf: Any, recvbuf: Any) -> Transfer:
    receive = read(recvbuf, comm.size, True)
    if is_in_place(sendbuf):
        return _exchange(np.concatenate(receive.blocks()), receive, sizes=receive.sizes())
    send = read(sendbuf, comm.size, False)
    return _exchange(send.joined(), receive, sizes=send.sizes())


def _exchange(x: Array, receive: Message, **options: Any) -> Transfer:
    out = receive.whole()
    blocks = tuple(receive.blocks()) if out is None else ()
    return Transfer(x, out, {"arriving": receive.sizes(), **options}, blocks)


class Method(NamedTuple):
    function: Function
    read: Callable[..., Transfer]  # it takes the method's arguments, and makes no call
    options: tuple[str, ...]  # of the transfer

    def in_python(self) -> Callable[..., None]:
        function, read, _ = self
        name, declining = function.name, barrier_for(function.name)

        @wraps(getattr(mpi.Comm, name))
        def carry(comm: Any, /, *args: Any, **kwargs: Any) -> None:
            if call := comm._ringcoll.call or connect(comm, name):
                try:
                    transfer = read(comm, *args, **kwargs)
                except ForMpi:
                    call(declining, (), None, None)
                except Exception as error:
                    core_of(comm).refuse(error, name)
                    raise
                else:
                    if _run(call, function, transfer):
                        return
            by_mpi[name](comm, *args, **kwargs)

        return carry


def _run(call: Callable[..., Any], function: Function, transfer: Transfer) -> bool:
    """False, on all ranks, if the call is MPI's after all."""
    x, out, options, blocks = transfer
    if out is not None and options.get("sizes", ()) is None:
        options["sizes"] = call(COUNTING, len(out), None, None)
        if options["sizes"] is NotImplemented:
            return False
    if (result := call(function, x, out, None, **options)) is NotImplemented:
        return False
    for block in blocks:
        block[:], result = result[: len(block)], result[len(block) :]
    return True


def _method(name: str, collective: Collective, read: Any, *options: str) -> Method:
    return Method(stand_in(name, collective), read, options)


_GATHER, _EXCHANGE = Collective.ALL_GATHER, Collective.ALL_TO_ALL
METHODS = {
    method.function.name: method
    for method in (
        Method(barrier_for("Barrier", Form.BUFFER), _barrier, ()),
        _method("Allreduce", Collective.ALLREDUCE, _allreduce, "op"),
        _method("Reduce_scatter_block", Collective.REDUCE_SCATTER, _reduce_scatter_block, "op"),
        _method("Reduce_scatter", Collective.REDUCE_SCATTER, _reduce_scatter, "op", "sizes"),
        _method("Allgather", _GATHER, partial(_allgather, read_blocks), "arriving"),
        _method("Allgatherv", _GATHER, partial(_allgather, read_vector), "arriving"),
        _method("Alltoall", _EXCHANGE, partial(_alltoall, read_blocks), "arriving", "sizes"),
        _method("Alltoallv", _EXCHANGE, partial(_alltoall, read_vector), "arriving", "sizes"),
    )
}
