"""Seeded uses of every name in horovod.torch. Rank 0 writes all ranks' outcomes to a JSON file.

parity.py runs it on real Horovod, whose environment has Python 3.9, and on ringcoll.
"""

import inspect
import json
import sys
import time
import warnings

import horovod.torch as hvd
import numpy as np
import torch
from mpi4py import MPI  # noqa: F401  (real Horovod can restart only if it did not start MPI)
from torch import nn

outcomes = {}


def plain(value):
    if torch.is_tensor(value):
        values = value.detach().to_dense().double().flatten().tolist()
        return {"dtype": str(value.dtype), "shape": list(value.shape), "values": values}
    if isinstance(value, list) or type(value) is tuple:
        return list(map(plain, value))
    return value


def probe(title, action, *args, **kwargs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            outcomes[title] = plain(action(*args, **kwargs))
        except Exception as error:
            outcomes[title] = f"raises {type(error).__name__}"
    if title.startswith("warning"):
        outcomes[title] = [each.category.__name__ for each in caught]


probe("rank before init", hvd.rank)
probe("allreduce before init", hvd.allreduce, torch.ones(1))
probe("is_initialized before init", hvd.is_initialized)
first = hvd.ProcessSet([0])
for query in (first.size, first.rank, first.included, hvd.global_process_set.size):
    probe(f"{query.__self__.process_set_id}.{query.__name__} before init", query)
hvd.init(process_sets=[first])
rank, size = hvd.rank(), hvd.size()
rng = np.random.default_rng(rank)


def data(*shape, dtype=torch.float32):
    return torch.tensor(rng.normal(size=shape) * 4).to(dtype)


def finished(start):
    return lambda *args, **kwargs: hvd.synchronize(start(*args, **kwargs))


def gradient(action, *shape):
    x = data(*shape).requires_grad_()
    results = action(x)
    result = results if torch.is_tensor(results) else results[0]
    result.backward(data(*result.shape))
    return x.grad


def queries():
    names = "rank size local_rank local_size cross_rank cross_size is_initialized mpi_enabled"
    names += " mpi_built gloo_built gloo_enabled nccl_built ddl_built ccl_built cuda_built"
    for name in [*names.split(), "rocm_built", "mpi_threads_supported"]:
        probe(name, getattr(hvd, name))
    for name in ["Average", "Sum", "Adasum", "Min", "Max", "Product"]:
        probe(name, getattr, hvd, name)
    for name in sorted(set(dir(hvd)) - {"init", "shutdown", "check_extension", "is_homogeneous"}):
        if name[0] != "_" and callable(getattr(hvd, name)) and not name.endswith("Error"):
            parameters = inspect.signature(getattr(hvd, name)).parameters.values()
            simple = (int, float, type(None))
            outcomes[f"signature of {name}"] = [
                [each.name, each.default if isinstance(each.default, simple) else "?"]
                for each in parameters
            ]


def reductions():
    for name in ["Average", "Sum", "Adasum", "Min", "Max", "Product"]:
        op = getattr(hvd, name)
        for dtype in (torch.float32, torch.float64, torch.int32, torch.int64):
            if name != "Adasum" or dtype.is_floating_point:
                probe(f"allreduce {name} {dtype}", hvd.allreduce, data(3, 2, dtype=dtype), op=op)
    factors = {"prescale_factor": 0.5, "postscale_factor": 3.0}
    for name in ("allreduce", "grouped_allreduce", "reducescatter", "grouped_reducescatter"):
        for suffix in ("", "_async", "_", "_async_")[: 4 if "all" in name else 2]:
            action = getattr(hvd, name + suffix)
            action = finished(action) if "async" in suffix else action
            for dtype in (torch.float32, torch.int64):
                for options in ({}, factors, {"op": hvd.Sum, **factors}):
                    xs = [data(6, 2, dtype=dtype), data(1, dtype=dtype)]
                    x = xs if "grouped" in name else xs[0]
                    title = f"{name}{suffix} {dtype} {options}"
                    probe(title, action, x, **options)
                    probe(f"{title}, input afterwards", lambda x=x: x)
        if "grouped" not in name:
            action = getattr(hvd, name)
            probe(f"{name} fp16", action, data(4).round(), compression=hvd.Compression.fp16)
    probe("float16", hvd.allreduce, data(4, dtype=torch.float16).round())
    probe("average=False", hvd.allreduce, data(2), average=False)
    probe("warning for average", hvd.allreduce, data(2), average=True)
    sparse = torch.sparse_coo_tensor([[rank, 4]], data(2, 3), (5, 3))
    for op in (hvd.Sum, hvd.Average):
        probe(f"sparse {op}", hvd.sparse_allreduce_async(sparse, f"sparse{op}", op))


def movements():
    for wrap, suffix in ((lambda action: action, ""), (finished, "_async")):
        probe(f"allgather{suffix}", wrap(getattr(hvd, f"allgather{suffix}")), data(rank + 1, 2))
        action = wrap(getattr(hvd, f"grouped_allgather{suffix}"))
        probe(f"grouped_allgather{suffix}", action, [data(rank + 1), data(2, 2)])
        for name in (f"broadcast{suffix}", f"broadcast{suffix}_"):
            x = data(3)
            probe(name, wrap(getattr(hvd, name)), x, size - 1)
            probe(f"{name}, input afterwards", lambda x=x: x)
        action, splits = wrap(getattr(hvd, f"alltoall{suffix}")), [rank + n for n in range(size)]
        probe(f"alltoall{suffix}", action, data(size * 2, 2))
        probe(f"alltoall{suffix} splits", action, data(sum(splits)), splits)
        probe(f"alltoall{suffix} tensor splits", action, data(sum(splits)), torch.IntTensor(splits))
    probe("allgather of scalars", hvd.allgather, data())
    probe("barrier", hvd.barrier)
    probe("broadcast_object", hvd.broadcast_object, {"from": rank}, size - 1)
    probe("allgather_object", hvd.allgather_object, "x" * rank)
    handles = {n: hvd.allreduce_async(data(2), name=n) for n in ("ab" if rank else "ba")}
    probe("by name", lambda: [hvd.synchronize(handles[name]) for name in "ab"])
    handle = hvd.allreduce_async(data(1))
    while not hvd.poll(handle):
        time.sleep(0.001)
    probe("poll, then synchronize", hvd.synchronize, handle)
    probe("synchronize twice", hvd.synchronize, handle)
    probe("poll afterwards", hvd.poll, handle)


def gradients():
    for op in (hvd.Sum, hvd.Average):
        options = {"op": op, "prescale_factor": 2.0, "postscale_factor": 0.25}
        for name in ("allreduce", "reducescatter"):
            single, grouped = getattr(hvd, name), getattr(hvd, f"grouped_{name}")
            probe(f"grad {name} {op}", gradient, lambda x, f=single, o=options: f(x, **o), 6)
            action = lambda x, f=grouped, o=options: f([x, x * 2], **o)  # noqa: E731
            probe(f"grad grouped_{name} {op}", gradient, action, 6)
    probe("grad allgather", gradient, hvd.allgather, rank + 1, 2)
    probe("grad grouped_allgather", gradient, lambda x: hvd.grouped_allgather([x, x * 2]), 2, 2)
    probe("grad broadcast", gradient, lambda x: hvd.broadcast(x, 1), 3)
    probe("grad alltoall", gradient, hvd.alltoall, size)
    probe(
        "grad alltoall splits",
        gradient,
        lambda x: hvd.alltoall(x, [rank + 1] * size),
        size * (rank + 1),
    )


def errors():
    probe("shapes differ", hvd.allreduce, data(2 + (rank == 1)))
    probe("dtypes differ", hvd.allreduce, data(2, dtype=torch.float64 if rank else torch.float32))
    probe("allgather shapes differ", hvd.allgather, data(2, 2 + rank))
    probe("reducescatter shapes differ", hvd.reducescatter, data(4 + rank))
    probe("roots differ", hvd.broadcast, data(2), rank)
    probe("op and average", hvd.allreduce, data(2), average=True, op=hvd.Sum)
    probe("alltoall does not divide", hvd.alltoall, data(size + 1))
    probe("too few splits", hvd.alltoall, data(size), [1])
    probe("splits too large", hvd.alltoall, data(size), [2] * size)
    probe("float splits", hvd.alltoall, data(size), torch.ones(size))
    probe("splits of two dimensions", hvd.alltoall, data(size), torch.ones(size, 2).int())
    probe("negative splits", hvd.alltoall, data(size), [-1] * size)
    probe("reducescatter of a scalar", hvd.reducescatter, data())
    probe("bad parameters", hvd.broadcast_parameters, 3, 0)
    probe("add a set when not dynamic", hvd.add_process_set, [1])
    probe("bad set", hvd.ProcessSet, ["a"])
    handle = hvd.allreduce_async(data(1), name="twice") if rank == 0 else None
    probe("a name twice", lambda: rank or hvd.allreduce_async(data(1), name="twice"))
    hvd.allreduce(data(1), name="meet")
    hvd.synchronize(hvd.allreduce_async(data(1), name="twice") if rank else handle)
    probe("bfloat16", hvd.allreduce, data(2, dtype=torch.bfloat16))
    probe("not contiguous", hvd.allreduce_, data(2, 3).T)
    probe("SyncBatchNorm on a CPU", hvd.SyncBatchNorm(2), data(3, 2))
    probe("SyncBatchNorm in eval", hvd.SyncBatchNorm(2).eval(), data(3, 2))


def joining():
    if rank:
        probe("Average with a rank joined", hvd.allreduce, torch.full((1,), 6.0), name="joined")
        probe("allgather with a rank joined", hvd.allgather, data(1), name="joined")
    time.sleep(0.3 * (rank == 1))
    probe("join", hvd.join)


def new_model():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    model.unused, model.frozen = nn.Parameter(data(2)), nn.Parameter(data(2), requires_grad=False)
    for parameter in model.parameters():
        parameter.data = data(*parameter.shape) / 8
    hvd.broadcast_parameters(model.state_dict(), 0)
    return model


def wrap(model, kind=torch.optim.SGD, **options):
    inner = kind(model.parameters(), lr=0.05, weight_decay=0.1)
    return hvd.DistributedOptimizer(inner, model.named_parameters(), **options)


def train(clip=False, kind=torch.optim.SGD, groups=None, **options):
    model = new_model()
    groups = [list(model[0].parameters())] if groups == "lists" else groups
    optimizer = wrap(model, kind, groups=groups, **options)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(3):
        optimizer.zero_grad()
        for _ in range(options.get("backward_passes_per_step", 1)):
            loss = model(data(5, 3)).square().mean()
            (loss + model.unused.sum() if options.get("op") == hvd.Adasum else loss).backward()
        if clip:
            optimizer.synchronize()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            with optimizer.skip_synchronize():
                optimizer.step()
        else:
            optimizer.step()
        scheduler.step()
    return [type(optimizer).__name__, *model.parameters()]


def misuse(action):
    model = new_model()
    optimizer = wrap(model)
    model(data(5, 3)).sum().backward()
    try:
        action(model, optimizer)
    finally:
        optimizer.synchronize()


def resume():
    model = new_model()
    optimizer = torch.optim.Adam(model[0].parameters(), lr=0.1 * (rank + 1))
    if rank == 0:
        model(data(5, 3)).sum().backward()
        optimizer.step()
    hvd.broadcast_optimizer_state(optimizer, 0)
    return [optimizer.param_groups[0]["lr"], optimizer.state[model[0].weight]["exp_avg"]]


def fresh_gradients():
    model = new_model()
    hvd.broadcast_optimizer_state(wrap(model), 0)
    return [parameter.grad for parameter in model.parameters()]


def scheduled_first():
    model = new_model()
    inner = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(inner, 1, 0.5)
    optimizer = hvd.DistributedOptimizer(inner, model.named_parameters())
    hvd.broadcast_optimizer_state(optimizer, 0)
    for _ in range(3):
        optimizer.zero_grad()
        model(data(5, 3)).square().mean().backward()
        optimizer.step()
        scheduler.step()
    return list(model.parameters())


def reordered(**options):
    pairs = [(name, nn.Parameter(data(2))) for name in ("acbd" if rank == 1 else "abcd")]
    hvd.broadcast_parameters(pairs, 0)
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD([p for _, p in pairs], 0.1), pairs, **options
    )
    for _ in range(2):
        optimizer.zero_grad()
        sum((p * data(2)).sum() for _, p in pairs).backward()
        optimizer.step()
    return [p for _, p in sorted(pairs)]


def shared_storage():
    flat = data(6)
    hvd.broadcast_parameters({"all": flat, "start": flat[:4], "end": flat[2:]}, 1)
    return flat


def embedding(kind=torch.optim.SGD, **options):
    table = nn.Embedding.from_pretrained(torch.ones(6, 2), freeze=False, sparse=True)
    optimizer = hvd.DistributedOptimizer(kind(table.parameters(), 0.1), **options)
    table(torch.tensor([rank, 5])).square().sum().backward()
    optimizer.step()
    return [table.weight, table.weight.grad.is_sparse]


def optimizers():
    for options in (
        {},
        {"clip": True},
        {"kind": torch.optim.Adam},
        {"op": hvd.Sum},
        {"op": hvd.Adasum},
        {"backward_passes_per_step": 2},
        {"gradient_predivide_factor": 4.0},
        {"num_groups": 2},
        {"groups": 2},
        {"groups": "lists"},
        {"compression": hvd.Compression.fp16},
    ):
        title = {key: getattr(value, "__name__", value) for key, value in options.items()}
        probe(f"train {title}", train, **options)
    probe("sparse gradients", embedding)
    probe("sparse_as_dense", embedding, sparse_as_dense=True)
    probe(
        "sparse_as_dense with SparseAdam", embedding, torch.optim.SparseAdam, sparse_as_dense=True
    )
    probe("sparse_as_dense with Adam", embedding, torch.optim.Adam, sparse_as_dense=True)
    probe("resume", resume)
    probe("gradients after broadcast_optimizer_state", fresh_gradients)
    probe("a scheduler made before wrapping", scheduled_first)
    for options in ({}, {"groups": 2}, {"op": hvd.Adasum}):
        probe(f"parameters in another order {options}", reordered, **options)
    probe("parameters that share storage", shared_storage)
    probe("zero_grad too early", misuse, lambda _, optimizer: optimizer.zero_grad())
    probe("backward twice", misuse, lambda model, _: model(data(5, 3)).sum().backward())
    probe("warning for two synchronizes", misuse, lambda _, o: (o.synchronize(), o.step()))
    probe("predivide with Sum", wrap, new_model(), op=hvd.Sum, gradient_predivide_factor=2.0)
    probe("bad groups", wrap, new_model(), groups=-1)
    a, b = new_model()[0].parameters()
    for title, names in {
        "missing": [("a", a)],
        "repeated": [("a", a), ("a", b)],
        "bare": [a, b],
    }.items():
        probe(f"names {title}", hvd.DistributedOptimizer, torch.optim.SGD([a, b], 1), names)


def process_sets():
    probe("static set", lambda: [first.process_set_id, first.size(), first.included(), first.ranks])
    probe("in a static set", lambda: rank or hvd.allreduce(data(2), process_set=first))
    hvd.barrier()
    hvd.shutdown()
    probe("after shutdown", lambda: [hvd.is_initialized(), first.process_set_id])
    hvd.init(process_sets="dynamic")
    odd = hvd.add_process_set(list(range(1, size, 2)))
    probe("dynamic set", lambda: [odd.process_set_id, odd.size(), odd.included(), odd.rank()])
    probe("a set twice", hvd.add_process_set, list(range(1, size, 2)))
    probe("set allreduce", hvd.allreduce, data(2), name="odd", process_set=odd)
    if odd.included():
        probe("set broadcast", hvd.broadcast, data(2), size - 1, process_set=odd)
        probe("set allgather", hvd.allgather, data(2), process_set=odd)
        probe("set broadcast_object", hvd.broadcast_object, rank, 1, process_set=odd)
        probe("set barrier", hvd.barrier, odd)
    probe("remove", lambda: [hvd.remove_process_set(s) for s in (odd, odd, hvd.global_process_set)])
    probe("start_timeline", hvd.start_timeline, sys.argv[1] + ".timeline")
    probe("stop_timeline", hvd.stop_timeline)


if __name__ == "__main__":
    for section in (
        queries,
        reductions,
        movements,
        gradients,
        optimizers,
        errors,
        joining,
        process_sets,
    ):
        section()
    everyones = hvd.allgather_object(outcomes)
    if rank == 0:
        with open(sys.argv[1], "w") as file:
            json.dump(everyones, file)
