import math

import pytest

from ringcoll._settings import read_settings


def test_arguments_come_before_the_environment(monkeypatch):
    monkeypatch.setenv("RINGCOLL_TIMEOUT", "5")
    monkeypatch.setenv("RINGCOLL_WARN_AFTER", "0")
    monkeypatch.setenv("RINGCOLL_KERNELS", " NumPy ")
    settings = read_settings({"timeout": 2.5, "kernels": None})
    assert (settings.timeout, settings.warn_after, settings.kernels) == (2.5, math.inf, "numpy")


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("timeout", "soon"),
        ("timeout", "nan"),
        ("warn_after", "-1"),
        ("link", "tcp"),
        ("kernels", "c"),
        ("segment_bytes", "0"),
        ("segment_bytes", "1.5"),
    ],
)
def test_a_bad_value_is_named(monkeypatch, field, value):
    with pytest.raises(ValueError, match=f"^{field} must be .*{value}"):
        read_settings({field: value})
    monkeypatch.setenv(f"RINGCOLL_{field.upper()}", value)
    with pytest.raises(ValueError, match=f"^RINGCOLL_{field.upper()} must be"):
        read_settings({})
