"""Labels, units and masks are compared or refused, never dropped without a word."""

from collections import UserList, deque

import numpy as np
import pytest

import ringcoll as rc

if rc.size() != 3:
    pytest.skip("importing these libraries on every rank count is slow", allow_module_level=True)
pd, pint, xr = map(pytest.importorskip, ("pandas", "pint", "xarray"))
pytestmark = pytest.mark.filterwarnings("ignore::pint.UnitStrippedWarning")
Quantity = pint.UnitRegistry().Quantity
PAIR, SQUARE = np.array([1.0, 2.0]), np.arange(9.0).reshape(3, 3)


class Measured(np.ndarray):
    """Spelled as astropy spells it."""

    unit = None


def measured(unit):
    x = PAIR.view(Measured)
    x.unit = unit
    return x


def long_series(last):
    return pd.Series(np.ones(5000), [*range(1, 5000), last])


# What rank 0 passes, what the others pass, and a word of the message.
DIFFERENT = {
    "index": (pd.Series(PAIR, ["b", "a"]), pd.Series(PAIR, ["a", "b"]), "'b', 'a'"),
    "numbered": (pd.Series(PAIR, [1, 0]), pd.Series(PAIR), "labels"),
    "far-down": (long_series(0), long_series(-1), "labels"),
    "columns": (pd.DataFrame({"x": PAIR, "y": PAIR}), pd.DataFrame({"y": PAIR, "x": PAIR}), "'y'"),
    "dates": (*(pd.Series(PAIR, pd.date_range(d, periods=2)) for d in ("2020", "2021")), "2020"),
    "unlabelled": (pd.Series(PAIR, ["b", "a"]), PAIR, "no labels"),
    "dims": (xr.DataArray(SQUARE, dims=["x", "y"]), xr.DataArray(SQUARE, dims=["y", "x"]), "'x'"),
    "coords": (xr.DataArray(PAIR, {"x": [5, 6]}), xr.DataArray(PAIR, {"x": [6, 5]}), "5, 6"),
    "attrs": (*(xr.DataArray(PAIR, attrs={"units": unit}) for unit in ("km", "m")), "km"),
    "units": (Quantity(PAIR, "km"), Quantity(PAIR, "m"), "kilometer"),
    "scalar-units": (Quantity(1.0, "km"), Quantity(1.0, "m"), "kilometer"),
    "wrapped-units": (*(xr.DataArray(Quantity(PAIR, unit)) for unit in ("km", "m")), "kilometer"),
    "subclass": (measured("km"), measured("m"), "km"),
    "bare": (measured("km"), PAIR, "no unit"),
    "in-a-deque": (*(deque([pd.Series(PAIR, list(index))]) for index in ("ba", "ab")), "'b', 'a'"),
    "in-a-sequence": (*(UserList([deque([measured(unit)])]) for unit in ("km", "m")), "km"),
    "in-a-list": ([measured("km")], [measured("m")], "km"),
}


@pytest.mark.parametrize("case", DIFFERENT)
def test_different_meanings_are_a_mismatch_and_equal_ones_work(rank, case):
    odd, usual, word = DIFFERENT[case]
    for _ in range(2):
        for same in (odd, usual):
            np.testing.assert_array_equal(rc.allreduce(same), 3 * np.asarray(same))
        x = usual if rank else odd
        for call in (rc.allreduce, rc.broadcast, lambda x: rc.grouped_allreduce({"k": x})):
            with pytest.raises(rc.MismatchError, match=word) as caught:
                call(x)
            assert caught.value.ranks == [0]


def test_labels_that_are_equal_in_another_spelling(rank):
    index = [pd.RangeIndex(1, 3), np.int32([1, 2]), pd.Index([1, 2], dtype=object)][rank]
    assert rc.allreduce(pd.Series(PAIR, index)).tolist() == [3, 6]
    assert rc.allreduce(pd.Series(PAIR) if rank else PAIR).tolist() == [3, 6]


def test_rows_that_are_concatenated_may_have_any_labels(rank):
    rows = [f"{rank}-{n}" for n in range(3)]
    for collective in (rc.all_gather, rc.all_to_all):
        result = collective(pd.DataFrame(SQUARE, rows, list("abc")))
        np.testing.assert_array_equal(result, collective(SQUARE))
        with pytest.raises(rc.MismatchError, match="axis 1"):
            collective(pd.DataFrame(SQUARE, rows, list("abc" if rank else "cba")))


def test_out_must_have_the_inputs_unit():
    out = measured("km").copy().view(Measured)
    out.unit = "km"
    with pytest.raises(ValueError, match=r"out has unit km.* m"):
        rc.allreduce(measured("m"), out=out)
    assert rc.allreduce(measured("km"), out=out).tolist() == [3, 6]


def test_a_mask_is_refused_wherever_it_is():
    class Variable:
        """As netCDF4's."""

        def __array__(self, dtype=None, copy=None):
            return masked

    masked = np.ma.masked_equal(PAIR, 1)

    class Rows:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return [masked, masked][index]

    inside = deque([masked]), [UserList([masked])], Rows(), [Variable()]
    for x in (masked, [masked, masked], [[1.0, np.ma.masked]], Variable(), *inside):
        with pytest.raises(TypeError, match="lose its mask"):
            rc.allreduce(x)
