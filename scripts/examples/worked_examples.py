"""Small reductions whose answers can be checked by eye. Run it on 2 ranks and on 4."""

import numpy as np

import ringcoll as rc

rank, size = rc.rank(), rc.size()


def show(title, text):
    """Rank 0 prints every rank's line, so that the lines come in order."""
    lines = rc.all_gather(np.frombuffer(f"  rank {rank}: {text}\n".encode(), np.uint8))
    if rank == 0:
        print(f"{title}\n{lines.tobytes().decode()}", end="")


x = np.array([[1, 2, 3, 4], [5, 6, 7, 8]])
columns = rc.reduce_scatter(x, axis=1, sizes="balanced")
show(f"reduce_scatter of {x.tolist()} along axis 1", columns.tolist())

columns = rc.reduce_scatter(x * 10**rank, axis=1, sizes="balanced")
show("the same, times 10**rank", columns.tolist())

chunk = rc.reduce_scatter(np.arange(1, 9), sizes="balanced")
show("reduce_scatter of 1 to 8", chunk.tolist())
show("all_gather of those chunks", rc.all_gather(chunk).tolist())

x = np.arange(32 * 128).reshape(1, 1, 32, 128)
part = rc.reduce_scatter(x, axis=3, sizes="balanced")
first, last = part[0, 0, 0, [0, -1]] // size
show(f"reduce_scatter of {x.shape} along axis 3", f"{part.shape}, {size} x columns {first}-{last}")

means = rc.grouped_allreduce([np.float32([rank, 0]), np.float16([0, rank])], op=rc.Average)
show(
    "grouped Average of float32 [rank, 0] and float16 [0, rank]",
    ", ".join(f"{mean.dtype} {mean.tolist()}" for mean in means),
)
