import gpus
import pytest
import torch
import torch.distributed as dist

import ringcoll as rc

RANK, SIZE = rc.rank(), rc.size()
gpu = gpus.gpu


@pytest.mark.parametrize("async_op", [False, True])
def test_collectives_follow_the_callers_stream(gpu, async_op):
    parts = [gpu.put(torch.zeros(2)) for _ in range(SIZE)]
    with gpu.late(torch.ones(2)) as x:
        works = [dist.all_reduce(x, async_op=async_op)]
    with gpu.late(torch.full((2,), float(RANK))) as own:
        works.append(dist.all_gather(parts, own, async_op=async_op))
    assert all(work.wait() for work in works if async_op)
    assert x.tolist() == [SIZE] * 2
    assert [part.tolist() for part in parts] == [[rank] * 2 for rank in range(SIZE)]


def test_messages_follow_the_callers_stream(gpu):
    with gpu.late(torch.full((2,), -1.0)) as arriving:
        work = dist.irecv(arriving, (RANK - 1) % SIZE)
        receiving = torch.cuda.current_stream(0)
    with gpu.late(torch.full((2,), RANK + 1.0)) as leaving:
        dist.send(leaving, (RANK + 1) % SIZE)
    work.wait()
    receiving.synchronize()
    assert arriving.tolist() == [(RANK - 1) % SIZE + 1] * 2
