"""Counts to 6 in an elastic job, with a commit at each step and no torch.

Its arguments are a folder, and faults as `rank:step:statement`, each of which strikes once.
Step -1 comes before MPI starts, and step 0 before the rank connects to the launcher.
"""

import os
import signal
import sys
import time
from pathlib import Path

import ringcoll as rc
from ringcoll.horovod._elastic.client import connect

folder, faults, rank = Path(sys.argv[1]), sys.argv[2:], int(os.environ["RANK"])


def die(number=signal.SIGKILL):
    os.kill(os.getpid(), number)


def offer(hosts):
    """Change what the discovery script prints, and wait for the launcher to notice."""
    (folder / "draft").write_text(hosts)
    (folder / "draft").replace(folder / "hosts")
    while not client.hosts_changed():
        time.sleep(0.02)


def die_in_commit():
    """After the manifest and one of the blocks."""
    send, sent = client._channel.send, []
    client._channel.send = lambda value: die() if sent[1:] else sent.append(send(value))


def strike(step):
    for number, fault in enumerate(faults):
        mark = folder / f"struck-{number}"
        if fault.startswith(f"{rank}:{step}:") and not mark.exists():
            mark.touch()
            exec(fault.split(":", 2)[2])


def entries(step, rank):
    return {"step": bytes([step]), "own": bytes([step, rank]) * 100_000}


strike(-1)
size = rc.size()
rc.barrier()
strike(0)
client = connect(rank, size)
ranks, saved = client.read("count")
done = saved["step"][0] if ranks else 0
assert not ranks or saved == entries(done, rank if rank < ranks else 0)
rc.barrier()
if rank == 0:
    print(f"from {done} on {size}")
for step in range(done + 1, 7):
    strike(step)
    client.commit("count", entries(step, rank))
    if rc.allreduce(int(client.hosts_changed())):
        client.announce_resize()
        sys.exit()
