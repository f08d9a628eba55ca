"""Runs a command on a cluster of pretend hosts, which have real ssh and Slurm.

    sudo python scripts/tools/pretend_cluster.py -- salloc --nodes 2 ringcoll run job.py

The command starts on `login`, and Slurm's nodes are `node1`, `node2` and so on. Each host has its
own name, /dev/shm and /run, and shares all other files. It needs what pretend_hosts.py needs,
but any MPI, and Debian's openssh-server, openssh-client, munge, slurmctld, slurmd and slurm-client.
Keys, settings and state are in a temporary folder, which only these hosts see in /etc.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pretend_hosts import SUBNET, no_namespaces, pretend_hosts

LOGIN = "login"
CPUS_PER_NODE = 8  # as Slurm counts them
_PROGRAMS = "unshare", "nsenter", "ssh", "sshd", "munged", "slurmctld", "slurmd", "sbatch"
_START_SECONDS = 60

# Its arguments are the host's name and the folder. The host lasts as long as this process.
_BOOT = """
hostname "$1"
mount -t tmpfs tmpfs /dev/shm
mount -t tmpfs -o mode=755 tmpfs /run
mkdir /run/sshd /run/munge /run/slurm
mount --bind "$2/hosts" /etc/hosts
mount --bind "$2/nsswitch.conf" /etc/nsswitch.conf
mount --bind "$2/ssh" /etc/ssh
mount --bind "$2/slurm" /etc/slurm
munged --force --key-file="$2/munge.key" --log-file="$2/$1.munge.log" --seed-file=/run/munge/seed
"$(command -v sshd)" -E "$2/$1.sshd.log"
if [ "$1" = login ]; then slurmctld; else slurmd; fi
echo up
exec sleep infinity
"""
_SSHD_CONFIG = """
HostKey {folder}/ssh/host_key
AuthorizedKeysFile {folder}/ssh/user_key.pub
StrictModes no
PasswordAuthentication no
KbdInteractiveAuthentication no
SetEnv HOME={folder}
"""
_SSH_CONFIG = """
IdentityFile {folder}/ssh/user_key
UserKnownHostsFile {folder}/ssh/known_hosts
BatchMode yes
KexAlgorithms curve25519-sha256
"""
_SLURM_CONFIG = """
ClusterName=pretend
SlurmctldHost={login}
StateSaveLocation=/run/slurm
SlurmdSpoolDir=/run/slurm
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.slurmd.log
TmpFS=/run
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
NodeName=node[1-{nodes}] CPUs={cpus}
PartitionName=all Nodes=ALL Default=YES
"""


def unavailable():
    """Why a pretend cluster cannot be made here, or None."""
    if missing := [program for program in _PROGRAMS if not shutil.which(program)]:
        return f"a pretend cluster needs {', '.join(missing)}"
    return no_namespaces()


class Cluster:
    def __init__(self, network, pids):
        self._network, self._pids = network, pids

    def command(self, program, host=LOGIN, folder=None):
        """A command that runs `program` on a host, by default in the present folder."""
        return [
            *("nsenter", f"--target={self._pids[host]}", "--net", "--uts", "--mount"),
            *("env", f"--chdir={folder or os.getcwd()}"),
            # Otherwise UCX sees one kernel, and the bytes bypass the network.
            *("UCX_TLS=tcp,self", "UCX_NET_DEVICES=eth0", *program),
        ]

    def programs_on(self, host):
        """The names of those that are running."""
        names = []
        for pid in self._network.pids(list(self._pids).index(host)):
            with suppress(OSError):
                names.append(Path(f"/proc/{pid}/comm").read_text().strip())
        return names

    @contextmanager
    def cut(self, host):
        number = list(self._pids).index(host)
        self._network.cut(number)
        try:
            yield
        finally:
            self._network.mend(number)


def _write_settings(folder, names):
    for part in ("ssh", "slurm"):
        (folder / part).mkdir()
    for key in ("host_key", "user_key"):
        command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "ssh" / key]
        subprocess.run(command, check=True)
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    facts = {"folder": folder, "login": LOGIN, "nodes": len(names) - 1, "cpus": CPUS_PER_NODE}
    addresses = [f"{SUBNET}.{number} {name}\n" for number, name in enumerate(names, 1)]
    for path, text in {
        "hosts": "".join(["127.0.0.1 localhost\n", *addresses]),
        "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
        "ssh/known_hosts": "* " + (folder / "ssh/host_key.pub").read_text(),
        "ssh/sshd_config": _SSHD_CONFIG.format(**facts),
        "ssh/ssh_config": _SSH_CONFIG.format(**facts),
        "slurm/slurm.conf": _SLURM_CONFIG.format(**facts),
        "slurm/cgroup.conf": "CgroupPlugin=cgroup/v1\n",  # the hosts have none to detect
    }.items():
        (folder / path).write_text(text)


def _logs(folder):
    return "".join(path.read_text() for path in folder.glob("*.log"))


def _wait_for_nodes(cluster, nodes, folder):
    deadline = time.monotonic() + _START_SECONDS
    command = cluster.command(["sinfo", "--noheader", "--Node", "--format=%t"])
    while subprocess.run(command, capture_output=True).stdout.split() != [b"idle"] * nodes:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Slurm's nodes have not come up:\n{_logs(folder)}")
        time.sleep(0.1)


@contextmanager
def pretend_cluster(nodes):
    names = [LOGIN, *(f"node{number}" for number in range(1, nodes + 1))]
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        _write_settings(folder, names)
        processes = cleanup.enter_context(ExitStack())  # which end with the network
        network = cleanup.enter_context(pretend_hosts(len(names)))
        pids = {}
        for number, name in enumerate(names):
            boot = ["unshare", "--uts", "--mount", "sh", "-ec", _BOOT, "boot", name, folder]
            host = subprocess.Popen(
                network.on(number, boot),
                env={"PATH": os.environ["PATH"]},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
            pids[name] = processes.enter_context(host).pid
            if host.stdout.readline() != b"up\n":
                raise OSError(f"{name} has not started:\n{_logs(folder)}")
        cluster = Cluster(network, pids)
        _wait_for_nodes(cluster, nodes, folder)
        yield cluster


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, default=2)
    parser.add_argument("program", nargs="+")
    options = parser.parse_args()
    if reason := unavailable():
        sys.exit(reason)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with pretend_cluster(options.nodes) as cluster:
        return subprocess.run(cluster.command(options.program)).returncode


if __name__ == "__main__":
    sys.exit(main())
