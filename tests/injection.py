"""Gives one rank a bad argument, in each place of a call in turn."""

import random

import ringcoll as rc


def check_each_bad_argument(label, call, arguments, bad_values):
    """`arguments(step)` gives good keywords, whose result depends on the step.

    `bad_values(name, good)` lists what to try in an argument's place. All ranks must raise, and the
    next call must give what it gives with no fault before it.
    """
    draw = random.Random(label)
    places = [
        (name, at)
        for name, good in arguments(0).items()
        for at in range(len(bad_values(name, good)))
    ]
    assert places
    witness = rc.Ring()  # apart from the ring that is under test
    expected = [str(call(**arguments(2 * step + 1))) for step in range(len(places))]
    for step, (name, at) in enumerate(places):
        given, culprit, error = arguments(2 * step + 2), draw.randrange(rc.size()), None
        if rc.rank() == culprit:
            given[name] = bad_values(name, given[name])[at]
        try:
            call(**given)
        except Exception as raised:
            error = repr(raised)
        after = str(call(**arguments(2 * step + 1)))
        errors, right = zip(*witness._communicator.share((error, after == expected[step])))
        assert all(errors) and all(right), (label, name, at, culprit, errors, right)
