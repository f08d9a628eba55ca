"""Bad arguments and disagreement: an error on every rank, nothing written, the ring still good."""

import numpy as np
import pytest
from reference import BFLOAT16

import ringcoll as rc


def ones(*shape, dtype="f"):
    return np.ones(shape, dtype)


def assert_ring_works(ring, size):
    assert (rc.allreduce(ones(77), comm=ring) == size).all()


def call(collective, x, **options):
    return collective, x, options


MISMATCHES = {
    r"shape \(3, 2\).*shape \(2, 3\)": (
        call("allreduce", ones(2, 3)),
        call("allreduce", ones(3, 2)),
    ),
    r"shape \(90000,\).*shape \(2,\)": (call("allreduce", ones(2)), call("allreduce", ones(90000))),
    r"shape \(1,\).*shape \(2000,\)": (call("allreduce", ones(2000)), call("allreduce", ones(1))),
    "bfloat16.* float16": (
        call("allreduce", ones(4, dtype="e")),
        call("allreduce", ones(4, dtype=BFLOAT16)),
    ),
    "op=Max.*op=Sum": (call("allreduce", ones(4)), call("allreduce", ones(4), op="max")),
    "op=Adasum.*op=Sum": (call("allreduce", ones(4)), call("allreduce", ones(4), op="adasum")),
    "wide=False.*wide=True": (call("allreduce", ones(4)), call("allreduce", ones(4), wide=False)),
    "name='b'.*name='a'": (
        call("allreduce", ones(4), name="a"),
        call("allreduce", ones(4), name="b"),
    ),
    "called broadcast.*called allreduce": (call("allreduce", ones(4)), call("broadcast", ones(4))),
    "root=1.*root=0": (call("broadcast", ones(4)), call("broadcast", ones(4), root=1)),
    "axis=1.*axis=0": (call("all_gather", ones(2, 2)), call("all_gather", ones(2, 2), axis=1)),
    r"\(any, 3\).*\(any, 2\)": (call("all_gather", ones(2, 2)), call("all_gather", ones(1, 3))),
    "group of 3.*group of 2": (
        call("grouped_allreduce", [ones(2)] * 2),
        call("grouped_allreduce", [ones(2)] * 3),
    ),
    "key 'b'.*key 'a'": (
        call("grouped_allreduce", {"a": ones(2)}),
        call("grouped_allreduce", {"b": ones(2)}),
    ),
}


@pytest.mark.parametrize("message", MISMATCHES)
def test_mismatch(ring, rank, size, needs, message):
    needs(2)
    for odd in {1, size - 1} | ({0} if size > 2 else set()):
        collective, x, options = MISMATCHES[message][rank == odd]
        if collective in ("allreduce", "broadcast"):
            options = {**options, "out": np.zeros_like(x)}
        with pytest.raises(rc.MismatchError, match=f"rank {odd} .*{message}") as caught:
            getattr(rc, collective)(x, **options, comm=ring)
        assert caught.value.ranks == [odd]
        assert not np.any(options.get("out"))
        assert_ring_works(ring, size)


def test_mismatch_between_calls_that_are_both_cached(rank, size, needs):
    needs(2)
    for count in (3, 4):
        rc.allreduce(ones(count))
    x = ones(3 + (rank == size - 1))
    with pytest.raises(rc.MismatchError):
        rc.allreduce(x, out=x)
    assert (x == 1).all()


def test_when_all_differ_rank_zero_is_the_standard(rank, size, needs):
    needs(2)
    with pytest.raises(rc.MismatchError) as caught:
        rc.allreduce(ones(rank + 1))
    assert caught.value.ranks == list(range(1, size))


def test_sizes_must_agree(rank, size, needs):
    needs(2)
    sizes = [0] * size
    sizes[rank == 1] = size
    with pytest.raises(rc.MismatchError, match="sizes="):
        rc.reduce_scatter(ones(size), sizes=sizes)


SHARED = ones(9)
BAD_ARGUMENTS = [
    (TypeError, "masked", call("allreduce", np.ma.masked_equal(ones(8), 0))),
    (TypeError, "dtype object", call("allreduce", ones(8, dtype=object))),
    (TypeError, "string", call("allreduce", np.array(["a"]))),
    (TypeError, "datetime", call("allreduce", ones(8, dtype="M8[s]"))),
    (ValueError, "read-only", call("allreduce", ones(8), out=np.broadcast_to(ones(8), 8))),
    (ValueError, "overlaps", call("allreduce", SHARED[:8], out=SHARED[1:])),
    (ValueError, "overlaps", call("allreduce", SHARED[:8], out=SHARED[7::-1])),
    (ValueError, r"shape \(9,\)", call("allreduce", ones(8), out=SHARED)),
    (TypeError, "dtype float64", call("allreduce", ones(8), out=ones(8, dtype="d"))),
    (TypeError, "out must be", call("allreduce", ones(8), out=[0] * 8)),
    (TypeError, "Average needs", call("allreduce", ones(8, dtype="i"), op="avg")),
    (TypeError, "Adasum needs", call("allreduce", ones(8, dtype=bool), op="adasum")),
    (TypeError, "no order", call("allreduce", ones(8, dtype="F"), op="min")),
    (TypeError, "not defined for float32", call("allreduce", ones(8), op=np.bitwise_or)),
    (TypeError, "turns int32 into", call("allreduce", ones(8, dtype="i"), op=np.logaddexp)),
    (ValueError, "unknown op 'total'", call("allreduce", ones(8), op="total")),
    (ValueError, "not associative", call("allreduce", ones(8), op=np.subtract)),
    (TypeError, "op must be", call("allreduce", ones(8), op=max)),
    (TypeError, "name must be", call("allreduce", ones(8), name=[3])),
    (ValueError, "root 99", call("broadcast", ones(8), root=99)),
    (ValueError, "axis 2", call("all_gather", ones(8), axis=2)),
    (TypeError, "axis must be", call("all_gather", ones(8), axis=0.0)),
    (ValueError, "sizes must", call("reduce_scatter", ones(8), sizes=[1] * 8)),
    (ValueError, "sizes must", call("reduce_scatter", ones(8), sizes="even")),
    (TypeError, "xs must be", call("grouped_allreduce", ones(8))),
    (TypeError, "tensor 'k'", call("grouped_allreduce", {"k": "text"})),
    (ValueError, "keys", call("grouped_allreduce", {"k": ones(8)}, out={"j": ones(8)})),
    (ValueError, "out has 0", call("grouped_allreduce", [ones(8)], out=[])),
    (ValueError, "overlaps", call("grouped_allreduce", [ones(9), ones(9)], out=[SHARED, SHARED])),
]


@pytest.mark.parametrize(("error", "cause", "bad"), BAD_ARGUMENTS)
def test_bad_arguments_on_one_rank(rank, size, error, cause, bad):
    # With the good calls' plans made, the bad ones must get past C too.
    rc.allreduce(ones(8))
    rc.all_gather(ones(8))
    rc.grouped_allreduce([ones(9), ones(9)])
    collective, x, options = bad
    out = np.zeros(8, "f")
    with pytest.raises(error if rank == size // 2 else rc.PeerError, match=cause) as caught:
        if rank == size // 2:
            getattr(rc, collective)(x, **options)
        else:
            rc.allreduce(ones(8), out=out)
    assert rank == size // 2 or caught.value.ranks == [size // 2]
    assert not out.any() and (SHARED == 1).all()
    assert_ring_works(None, size)


@pytest.mark.parametrize("collective", [rc.reduce_scatter, rc.all_to_all])
def test_a_length_that_does_not_divide(size, needs, collective):
    needs(2)
    with pytest.raises(ValueError, match=f'length {size + 1} .* {size} ranks.*sizes="balanced"'):
        collective(ones(size + 1))


@pytest.mark.parametrize("ragged", [False, True])
def test_all_gather_into_the_wrong_length(ring, rank, size, ragged):
    lengths = [1 + ragged * each for each in range(size)]
    out = np.zeros(sum(lengths) + (rank == 0), "f")
    with pytest.raises(rc.PeerError if rank else ValueError, match="out has shape"):
        rc.all_gather(ones(lengths[rank]), out=out, comm=ring)
    assert not out.any()
    assert_ring_works(ring, size)


def test_an_error_is_chained_to_the_one_being_handled(ring, rank, needs):
    needs(2)
    with pytest.raises(rc.MismatchError) as caught:
        try:
            raise KeyError("first")
        finally:
            rc.allreduce(np.ones(1 + rank), comm=ring)
    assert repr(caught.value.__context__) == "KeyError('first')"
