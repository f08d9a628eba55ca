"""Notices as records in the ranks' inboxes. A rank whose inbox has gone without one has died."""

from collections.abc import Callable, Iterable, Iterator
from time import monotonic  # by name, so that a test's mock of it stays out

from ringcoll._health.notices import Broken, Left, Notice
from ringcoll._transport.store.files import Address
from ringcoll._transport.store.inbox import Inbox, Kind

DIED = "has died"
LOOK_SECONDS = 0.1


class InboxNotices:
    def __init__(self, inbox: Inbox, addresses: list[Address]) -> None:
        self.inbox, self.addresses = inbox, addresses
        self.rank, self.ranks = addresses.index(inbox.address), len(addresses)
        self.rank_of = {address.token: rank for rank, address in enumerate(addresses)}
        self.on_stop: list[Callable[[], None]] = []
        self._present = set(range(self.ranks)) - {self.rank}
        self._missed: set[int] = set()
        self._next_look = 0.0

    def tell(self, ranks: Iterable[int], notice: Notice) -> None:
        try:
            for rank in ranks:
                self.inbox.post(self.addresses[rank], Kind.NOTICE, notice)
        except OSError as error:
            if not error.errno:  # a signal handler's
                raise
            # With no descriptor to spare, it can still vanish.
            if isinstance(notice, Left | Broken):
                self.inbox.close()

    def has_arrivals(self) -> bool:
        return self.inbox.has(Kind.NOTICE)

    def arrivals(self) -> Iterator[tuple[int, Notice]]:
        """A death is reported one look late. By then the rank's last notice has been read, and so
        have its last segments, if it died just after it had done its part."""
        dead: set[int] = set()
        if monotonic() >= self._next_look:
            self._next_look, dead = monotonic() + LOOK_SECONDS, self._missed
            self._missed = {rank for rank in self._present if not self.addresses[rank].is_alive()}
        while record := self.inbox.take(Kind.NOTICE):
            token, notice = record
            if (sender := self.rank_of.get(token)) is not None:
                if isinstance(notice, Left):
                    self._present.discard(sender)
                yield sender, notice
        for rank in dead & self._present:
            self._present.remove(rank)
            yield rank, Left(None, DIED)

    def stop_messages(self) -> None:
        while self.on_stop:
            self.on_stop.pop()()

    def settle(self, is_broken: bool, is_deserted: bool) -> bool:
        return True

    def close(self) -> None:
        self.inbox.close()
