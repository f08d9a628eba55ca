"""Averages a safetensors checkpoint across the ranks with one grouped_allreduce.

    mpiexec -n 4 python scripts/examples/average_checkpoint.py microsoft/resnet-50

Each rank perturbs its copy. The result is checked against NumPy and timed beside a loop of MPI's
allreduce. Integer tensors, such as batch-norm step counters, have no average and are left alone.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
from mpi4py import MPI
from safetensors.numpy import load_file

import ringcoll as rc

world = MPI.COMM_WORLD


def locate(source):
    if Path(source).is_file():
        return source
    from huggingface_hub import hf_hub_download

    return hf_hub_download(source, "model.safetensors")


def perturbed(tensor, index, rank):
    noise = np.random.default_rng([index, rank]).random(tensor.shape, np.float32) - 0.5
    return np.asarray(tensor * (1 + noise / 100), tensor.dtype)


def seconds(step):
    rc.barrier()
    start = time.perf_counter()
    step()
    return rc.allreduce(time.perf_counter() - start, op=rc.Max)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", help="a .safetensors file, or a model's name on Hugging Face")
    source = parser.parse_args().source
    if world.rank == 0:
        locate(source)  # one download, which the others then find in the cache
    rc.barrier()
    saved = sorted(load_file(locate(source)).items())
    saved = [(name, tensor) for name, tensor in saved if tensor.dtype.kind == "f"]
    own = {name: perturbed(tensor, index, world.rank) for index, (name, tensor) in enumerate(saved)}

    average = rc.grouped_allreduce(own, op=rc.Average)

    for index, (name, tensor) in enumerate(saved):
        copies = [perturbed(tensor, index, rank) for rank in range(world.size)]
        limits = np.finfo(tensor.dtype)
        expected = np.mean(copies, axis=0, dtype=np.float64)
        np.testing.assert_allclose(average[name], expected, world.size * limits.eps, limits.tiny)

    # MPI has no portable half-precision type.
    plain = [tensor.astype(np.promote_types(tensor.dtype, "f")) for tensor in own.values()]
    totals = [np.empty_like(tensor) for tensor in plain]

    def mpi_loop():
        for tensor, total in zip(plain, totals):
            world.Allreduce(tensor, total)
            total /= world.size

    def grouped():
        rc.grouped_allreduce(own, op=rc.Average, out=average)

    ours, theirs = map(
        statistics.median, zip(*[(seconds(grouped), seconds(mpi_loop)) for _ in range(5)])
    )
    if world.rank == 0:
        mib = sum(tensor.nbytes for tensor in own.values()) / 2**20
        print(f"{len(own)} tensors, {mib:.1f} MiB, {world.size} ranks: the average matches NumPy")
        print(f"grouped_allreduce {ours * 1e3:.1f} ms, loop of MPI's {theirs * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
