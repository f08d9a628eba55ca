"""Commits, as the launcher holds them.

Each rank's state is cut into blocks that are known by their digests. So what the ranks have in
common, or what has not changed since the last commit, is sent and held once.
"""

import hashlib
import threading
from collections.abc import Iterable, Mapping
from itertools import chain

Manifest = dict[str, list[bytes]]  # of one rank: for each entry of its state, the blocks' digests

# Small, so that the few values which differ between ranks, such as BatchNorm's, cost little.
_BLOCK_BYTES = 64 << 10


def cut(entries: Mapping[str, bytes]) -> tuple[Manifest, dict[bytes, memoryview]]:
    manifest: Manifest = {name: [] for name in entries}
    blocks = {}
    for name, data in entries.items():
        for start in range(0, len(data), _BLOCK_BYTES):
            block = memoryview(data)[start : start + _BLOCK_BYTES]
            manifest[name].append(digest := hashlib.sha256(block).digest())
            blocks[digest] = block
    return manifest, blocks


class Commits:
    """The last whole commit of each call of a training function. Any thread may use it."""

    def __init__(self) -> None:
        self.changes = 0  # how many commits have differed from the one before
        self._lock = threading.Lock()
        self._whole: dict[str, list[Manifest]] = {}
        self._parts: dict[int, Manifest] = {}  # of the commit that is arriving
        self._blocks: dict[bytes, bytes] = {}
        self._claimed: set[bytes] = set()

    def claim(self, manifest: Manifest) -> set[bytes]:
        """The blocks that this rank must send: those neither held nor on their way."""
        with self._lock:
            wanted = _digests([manifest]).difference(self._blocks, self._claimed)
            self._claimed |= wanted
            return wanted

    def add(
        self, call: str, rank: int, ranks: int, manifest: Manifest, blocks: dict[bytes, bytes]
    ) -> None:
        """The last rank's part makes the commit whole, and only then does it replace another."""
        with self._lock:
            self._blocks |= blocks
            self._parts[rank] = manifest
            if len(self._parts) == ranks:
                commit = [self._parts[each] for each in range(ranks)]
                self.changes += commit != self._whole.get(call)
                self._whole[call] = commit
                self._keep_only_whole()

    def drop_unfinished(self) -> None:
        with self._lock:
            self._keep_only_whole()

    def read(self, call: str, rank: int) -> tuple[int, dict[str, list[bytes]]]:
        """How many ranks made the commit, or 0, and this rank's blocks. New ranks get rank 0's."""
        with self._lock:
            if not (commit := self._whole.get(call)):
                return 0, {}
            entries = commit[rank if rank < len(commit) else 0].items()
            return len(commit), {name: [self._blocks[d] for d in each] for name, each in entries}

    def _keep_only_whole(self) -> None:
        self._parts.clear()
        self._claimed.clear()
        needed = _digests(chain(*self._whole.values()))
        self._blocks = {digest: self._blocks[digest] for digest in needed}


def _digests(manifests: Iterable[Manifest]) -> set[bytes]:
    return {digest for manifest in manifests for digest in chain(*manifest.values())}
