"""Cutting the bars into training, validation and test periods."""

from dataclasses import dataclass
from typing import NamedTuple

from trl_trading.data import clock
from trl_trading.data.bars import Bars
from trl_trading.errors import UserError


@dataclass(frozen=True)
class Period:
    """Rows `start` to `stop - 1` of the bars.

    Attributes:
        fit: the rows that statistics used in this period may be fitted on.
    """

    name: str
    start: int
    stop: int
    fit: range

    @classmethod
    def whole(cls, bars: Bars) -> "Period":
        """Return all the bars as one training period."""
        return cls("train", 0, len(bars), range(len(bars)))


class Periods(NamedTuple):
    """The training, validation and test periods that `split` returns."""

    train: Period
    valid: Period
    test: Period


def split(bars: Bars, valid_start: str | None = None, test_start: str | None = None) -> Periods:
    """Split the bars at `valid_start` and `test_start`; by default at 60% and 80% of the bars.

    Validation and the test each start on the first bar at or after the given time.

    When only one time is given and the default for the other would cross it, validation takes
    half of the bars after `valid_start`, or a quarter of those before `test_start`.
    """
    total = len(bars)
    valid = int(total * 0.6) if valid_start is None else row_at(bars, valid_start, "valid_start")
    test = int(total * 0.8) if test_start is None else row_at(bars, test_start, "test_start")
    if test - valid < 2 and test_start is None:
        test = (valid + total) // 2
    elif test - valid < 2 and valid_start is None:
        valid = int(test * 0.75)
    if min(valid, test - valid, total - test) < 2:
        raise UserError(
            f"The {total} bars from {bars.label(0)} to {bars.label(-1)} leave {valid} for "
            f"training, {max(test - valid, 0)} for validation and {total - test} for the test, "
            "and each period needs at least 2. Use more data, or put data.test_start inside that "
            "span, and after any data.valid_start."
        )
    fit = range(valid)
    return Periods(
        Period("train", 0, valid, fit),
        Period("valid", valid, test, fit),
        Period("test", test, total, fit),
    )


def row_at(bars: Bars, time: str, option: str) -> int:
    """Return the first row at or after `time`, which is the value of `option`."""
    return int(bars.times.searchsorted(clock.parse_time(time, option)))
