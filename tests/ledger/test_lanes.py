import numpy as np
from numba import njit

from trl_trading.ledger.lanes import (
    any_of,
    lane,
    lane_numbers,
    maximum,
    minimum,
    put,
    sqrt,
    take,
    trunc,
    where,
)
from trl_trading.ledger.numpy_lanes import WIDTH


@njit(error_model="numpy")
def apply(table, out):
    rows = lane_numbers()
    a, b = take(table, rows, 0), take(table, WIDTH - 1 - rows, 1)
    values = (
        a + b,
        2 - a,
        a * b,
        a / b,
        -a,
        abs(a),
        trunc(a),
        sqrt(abs(b)),
        minimum(a, b),
        maximum(a, 0),
    )
    for column, each in enumerate(values):
        put(out, rows, column, each)
    put(out, rows, 10, where(((a < b) | (a == 3)) & ~(b >= 2), a, 7))
    put(out, rows, 11, where(a != a, 1, 0))
    return any_of(a > 3), any_of(a > 2), lane(b, 0)


def test_lanes_compute_as_numpy_does():
    a = np.array([0.0, -1.5, 3.0, np.nan, 2.75, -np.inf, 1e-300, -0.2])
    b, out = np.array([1.0, -1.0, 0.0, 1.0, -4.0, 2.0, 1.0, 0.5]), np.empty((WIDTH, 12))
    with np.errstate(all="ignore"):
        assert apply(np.stack([a, b[::-1]], 1), out) == (False, True, 1.0)
        expected = [a + b, 2 - a, a * b, a / b, -a, abs(a), np.trunc(a), np.sqrt(abs(b))]
    expected += [np.minimum(a, b), np.maximum(a, 0)]
    expected += [np.where(((a < b) | (a == 3)) & ~(b >= 2), a, 7), np.isnan(a)]
    np.testing.assert_array_equal(out.T, expected)
