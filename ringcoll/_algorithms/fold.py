"""Small calls. Every rank's whole input reaches every other in the opening message, so each rank
works out its result alone, in the order that the other algorithms would have used."""

from ringcoll._algorithms import two_level
from ringcoll._algorithms.steps import Position, Step, Steps, terms_of


def reduced(me: Position, chunks: tuple[int, ...]) -> Steps:
    terms = dict(zip(me.order, terms_of(me.order, me)))
    for chunk in chunks:
        hosts = two_level.order_of(chunk, me.hosts)
        yield Step(chunk, tuple(tuple(map(terms.__getitem__, host)) for host in hosts), chunk)


def gathered(me: Position, ranks: tuple[int, ...]) -> Steps:
    """This rank's chunk of each of these ranks' inputs. An input that is not cut is one chunk."""
    for rank in ranks:
        yield Step(me.rank, (terms_of([rank], me),), place=rank)


def scanned(me: Position, ranks: int) -> Steps:
    """The total of the first `ranks` ranks."""
    if ranks:
        yield Step(0, (terms_of(range(ranks), me),), place=0)
