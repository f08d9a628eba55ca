"""Names take part in agreement, so a call that is dropped or moved on one rank is an error."""

import jax
import jax.numpy as jnp
import numpy as np

import ringcoll as rc
import ringcoll.jax as rj


def slowly(x):
    return x + 0 * (x @ x @ x)


def test_independent_calls_run_in_program_order(rank, size):
    def calls(x):
        inputs = [slowly(x + i) if (i + rank) % 3 == 0 else x + i for i in range(12)]
        return [rj.allreduce(each, name=str(i)) for i, each in enumerate(inputs)][::-1]

    compiled, x = jax.jit(calls), jnp.zeros((200, 200))
    for _ in range(5):
        results = compiled(x) if rank else calls(x)
        assert [np.asarray(each)[0, 0] for each in results] == [size * i for i in range(12)][::-1]


def test_calls_whose_results_are_unused_still_run(rank):
    def calls(x):
        rj.allreduce(x, name="top")
        rj.allreduce(x, name="top")
        jax.jit(lambda x: rj.allreduce(x, name="nested"))(x)
        jax.lax.scan(lambda c, _: (c, rj.allreduce(x, name="scan")), 0, length=3)
        jax.lax.cond(x > 0, lambda: rj.allreduce(x, name="cond"), lambda: x)
        jax.lax.while_loop(lambda n: n < 2, lambda n: (rj.allreduce(x, name="while"), n + 1)[1], 0)

    names = ["top", "top", "nested", "scan", "scan", "scan", "cond", "while", "while"]
    before = rc.stats().calls
    if rank == 0:
        jax.jit(calls)(np.float32(1))
    else:
        for name in names:
            rc.allreduce(np.float32(1), name=name)
    assert rc.stats().calls - before == len(names)


def test_later_calls_do_not_overtake_a_compiled_one(rank, size):
    first = jax.jit(lambda x: rj.allreduce(x[0, 0], name="compiled"))
    prepare, x = jax.jit(slowly), jnp.ones((500, 500))
    for _ in range(3):
        submitted = rc.submit(rc.allreduce, 4, name="submitted")
        compiled = first(prepare(x) if rank == 0 else x)
        plain = rc.allreduce(2, name="plain")
        eager = rj.allreduce(3, name="eager")
        assert [compiled, plain, eager, submitted.result()] == [size * n for n in (1, 2, 3, 4)]


def test_tracing_makes_no_call(size):
    before = rc.stats().calls
    assert jax.eval_shape(rj.all_gather, np.ones((2, 3))).shape == (2 * size, 3)
    jax.jit(jax.grad(rj.allreduce)).lower(1.0).compile()
    assert rc.stats().calls == before
