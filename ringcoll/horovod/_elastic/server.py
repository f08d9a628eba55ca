"""The launcher's end of its connections to the ranks, for one start of the job."""

import errno
import ipaddress
import math
import os
import socket
import threading
from collections.abc import Iterable
from contextlib import closing, suppress

from ringcoll._front import awake_seconds
from ringcoll.horovod._elastic.channel import LAUNCHER, RANK, SecureSocket
from ringcoll.horovod._elastic.commits import Commits

# A host is lost after 30 s of silence. Its kernel answers these probes, however busy the rank is.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 30_000}
_SILENCE = (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH)


class Server:
    """Each start has its own key, so that a rank left over from an earlier one cannot commit."""

    def __init__(self, commits: Commits, hosts: dict[str, int]) -> None:
        self.hosts_changed = False  # for the ranks to ask about
        self.resizing_since = math.inf
        self.silent: set[int] = set()  # ranks whose hosts have stopped answering
        # In order of time: the ranks that each blamed on leaving, or None if it just vanished.
        self._endings: dict[int, list[int] | None] = {}
        self._commits, self._ranks = commits, sum(hosts.values())
        self._connected: set[int] = set()
        self._key = os.urandom(32)
        self._served: list[tuple[SecureSocket, threading.Thread]] = []
        addresses = _own_addresses(hosts)
        interface = addresses[0] if len(addresses) == 1 and _is_loopback(addresses[0]) else ""
        self._listener = socket.create_server((interface, 0), backlog=socket.SOMAXCONN)
        port = self._listener.getsockname()[1]
        self.invitation = ",".join([self._key.hex(), str(port), *addresses])
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    @property
    def all_connected(self) -> bool:
        return len(self._connected) == self._ranks

    @property
    def left(self) -> set[int]:
        """The ranks whose scripts came to an end, well or badly."""
        return {rank for rank, blamed in self._endings.items() if blamed is not None}

    def vanished_first(self) -> list[int]:
        """The ranks whose disappearance began the job's end, if that is how it began."""
        if not self.all_connected or not self._endings:
            return []
        first, blamed = next(iter(self._endings.items()))
        suspects = [first] if blamed is None else blamed
        return [rank for rank in suspects if rank not in self.left]

    def close(self) -> None:
        with self._listener, suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
            self._acceptor.join()
        for channel, thread in self._served:
            channel.interrupt()
            thread.join()
        self._commits.drop_unfinished()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for name, value in _KEEPALIVE.items():
                    if hasattr(socket, name):
                        connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
                channel = SecureSocket(connection)
                thread = threading.Thread(target=self._serve, args=(channel,), daemon=True)
                self._served = [each for each in self._served if each[1].is_alive()]
                self._served.append((channel, thread))
                thread.start()

    def _serve(self, channel: SecureSocket) -> None:
        with closing(channel), suppress(OSError):
            channel.greet(self._key, LAUNCHER, RANK)
            channel.send(self._ranks)
            self._connected.add(rank := channel.receive())
            try:
                while True:
                    channel.send(self._answer(channel, rank))
            except OSError as error:
                if error.errno in _SILENCE:
                    self.silent.add(rank)
                self._endings.setdefault(rank, None)

    def _answer(self, channel: SecureSocket, rank: int) -> object:
        match channel.receive():
            case "read", call:
                return self._commits.read(call, rank)
            case "commit", call, manifest:
                channel.send(wanted := list(self._commits.claim(manifest)))
                blocks = {digest: channel.receive() for digest in wanted}
                self._commits.add(call, rank, self._ranks, manifest, blocks)
            case ("check",):
                return self.hosts_changed
            case ("resize",):
                self.resizing_since = awake_seconds()
            case "leave", blamed:
                self._endings[rank] = blamed
        return None


def _own_addresses(hosts: Iterable[str]) -> list[str]:
    """Those by which the hosts can reach this one. Loopback, which suits only some, is last."""
    return sorted(dict.fromkeys(map(_address_facing, hosts)), key=_is_loopback)


def _address_facing(host: str) -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((host.rpartition("@")[2], 9))  # which picks a route, and sends nothing
        except (OSError, UnicodeError):  # a name that only ssh knows
            return socket.gethostname()
        return str(probe.getsockname()[0])


def _is_loopback(address: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(address).is_loopback
    return False
