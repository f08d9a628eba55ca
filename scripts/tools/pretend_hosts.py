"""Runs a command on hosts made of network namespaces, joined by rate-limited links.

    sudo python scripts/tools/pretend_hosts.py --hosts 3 --ranks-per-host 2 -- python job.py

It needs root, iproute2 and MPICH, and removes the namespaces afterwards. No traffic leaves them.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ringcoll._launch.mpiexec import MPICH, find_mpiexec

SUBNET = "10.77.0"


def unavailable():
    """Why pretend hosts cannot be made here, or None."""
    if find_mpiexec().family != MPICH:
        return "pretend hosts need MPICH's launcher"
    return no_namespaces()


def no_namespaces():
    try:
        with pretend_hosts(1):
            return None
    except (OSError, subprocess.CalledProcessError) as error:
        return f"cannot make network namespaces: {getattr(error, 'stderr', None) or error}"


def _do(line):
    """`line` holds only names made here, and a rate that has been parsed as a number."""
    return subprocess.run(line.split(), check=True, capture_output=True, text=True).stdout


def _remove(namespace):
    for pid in _do(f"ip netns pids {namespace}").split():
        with suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    _do(f"ip netns delete {namespace}")


class Hosts:
    def __init__(self, prefix, remote_shell):
        self._prefix = prefix
        self._remote_shell = remote_shell

    def on(self, host, program):
        return ["ip", "netns", "exec", f"{self._prefix}-{host + 1}", *program]

    def command(self, numbers, ranks, program, at_a_time=1):
        """A command that deals `ranks` ranks to the hosts with these numbers, counted from 0."""
        hosts = ",".join(f"{SUBNET}.{number + 1}:{at_a_time}" for number in numbers)
        return [
            *self.on(0, []),
            # Otherwise UCX sees one kernel, and the bytes bypass the network.
            *("env", "UCX_TLS=tcp,self", "UCX_NET_DEVICES=eth0"),
            *(find_mpiexec().path, "-iface", "eth0", "-launcher", "ssh"),
            *("-launcher-exec", self._remote_shell, "-hosts", hosts, "-n", str(ranks)),
            *program,
        ]

    def pids(self, host):
        return _do(f"ip netns pids {self._prefix}-{host + 1}").split()

    def cut(self, host):
        _do(f"ip -n {self._prefix} link set port{host + 1} nomaster")

    def mend(self, host):
        _do(f"ip -n {self._prefix} link set port{host + 1} master bridge0")


@contextmanager
def pretend_hosts(count, megabits=1000):
    switch = f"ringcoll-{uuid.uuid4().hex[:8]}"
    with ExitStack() as cleanup:
        _do(f"ip netns add {switch}")
        cleanup.callback(_remove, switch)
        _do(f"ip -n {switch} link add name bridge0 up type bridge")
        for number in range(1, count + 1):
            host, port = f"{switch}-{number}", f"port{number}"
            _do(f"ip netns add {host}")
            cleanup.callback(_remove, host)
            _do(f"ip -n {switch} link add {port} type veth peer name eth0 netns {host}")
            _do(f"ip -n {switch} link set {port} master bridge0 up")
            _do(f"ip -n {host} address add {SUBNET}.{number}/24 dev eth0")
            _do(f"ip -n {host} link set eth0 up")
            _do(f"ip -n {host} link set lo up")
            shaping = f"tbf rate {megabits:d}mbit burst 256k latency 20ms"
            _do(f"tc -n {host} qdisc add dev eth0 root {shaping}")
        # Stands in for ssh, which is called as: ssh -x ADDRESS COMMAND...
        remote_shell = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "enter")
        remote_shell.write_text(
            f"#!/bin/sh\nhost={shlex.quote(switch)}-${{2##*.}}\nshift 2\n"
            'exec ip netns exec "$host" sh -c "$*"\n'
        )
        remote_shell.chmod(0o700)
        yield Hosts(switch, str(remote_shell))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hosts", type=int, default=2)
    parser.add_argument("--ranks-per-host", type=int, default=1)
    parser.add_argument("--alternate", action="store_true", help="deal the ranks out like cards")
    parser.add_argument("--megabits", type=int, default=1000, help="per second, out of each host")
    parser.add_argument("program", nargs="+")
    options = parser.parse_args()
    if reason := unavailable():
        sys.exit(reason)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    ranks = options.hosts * options.ranks_per_host
    at_a_time = 1 if options.alternate else options.ranks_per_host
    with pretend_hosts(options.hosts, options.megabits) as hosts:
        command = hosts.command(range(options.hosts), ranks, options.program, at_a_time)
        return subprocess.run(command).returncode


if __name__ == "__main__":
    sys.exit(main())
