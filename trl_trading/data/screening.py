"""Keeping bad bars out of results: each is made a gap, or refused if the data leaves a doubt.

Each result also looks for suspect bars itself, so that bars built in Python get the same check.
"""

import re
from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd

from trl_trading.data import clock
from trl_trading.data.bars import PRICES, Bars
from trl_trading.data.quality import QualityIssue, Suspect, find_suspects, without_suspects
from trl_trading.data.readers.names import match_assets
from trl_trading.errors import OptionError, UserError
from trl_trading.utils.options import counted, suggest

Answers = bool | Mapping[str, bool | None] | None  # the values of `data.drop_suspects`
_LONG_RUN = 10  # repeats of a price
_CHANGES = 20  # how many changes of a price show how finely it is quoted
_BLOCK = 10  # how many steps between bars show their size


class JumpError(UserError):
    """A price jumps and stays there, and the user has not said whether that is a split.

    Attributes:
        bars: the data, with those jumps left in.
        is_newest: whether all the jumps are on the newest bar, and so may yet be spikes.
    """

    bars: Bars
    is_newest: bool


def screen_suspects(
    bars: Bars, given: Answers, known: Collection[str]
) -> tuple[Bars, list[Suspect]]:
    """Apply `data.drop_suspects`. Return the bars, and the jumps that it has no answer for.

    Args:
        known: the assets that `given` may name, which include those that were not selected.
    """
    named = _by_asset(given, known)
    answers = [
        named.get(asset, named.get("default", False if asset in bars.unscreened else None))
        for asset in bars.assets
    ]
    real = [asset for asset, answer in zip(bars.assets, answers, strict=True) if answer is False]
    bars = bars if tuple(real) == bars.unscreened else bars.replace(unscreened=real)
    if len(real) == len(bars.assets):
        return bars, []
    suspects = [each for each in find_suspects(bars) if answers[each.asset] is not False]
    glitches = [each for each in suspects if each.kind != "jump"]
    splits = [each for each in suspects if each.kind == "jump" and answers[each.asset]]
    if dropped := glitches + splits:
        titles = ("Spikes and bad prints, read as gaps", "Taken for splits, by data.drop_suspects")
        notes = [
            str(QualityIssue(title, [each.describe(bars) for each in found]))
            for title, found in zip(titles, (glitches, splits), strict=True)
            if found
        ]
        bars = without_suspects(bars, dropped).replace(repairs=[*bars.repairs, *notes])
        # Under `true`, a gap keeps its other fields, which the hashes of stored runs include.
        bars = with_gaps(bars, ~bars.priced & [answer is None for answer in answers])
    return bars, [each for each in suspects if each.kind == "jump" and not answers[each.asset]]


def with_gaps(bars: Bars, where: np.ndarray) -> Bars:
    """Empty every field where the `[time, asset]` mask is set."""
    changed = (name for name in bars.fields if not np.isnan(bars.array(name)[where]).all())
    fields = {name: np.where(where, np.nan, bars.array(name)) for name in changed}
    return bars.with_fields(fields) if fields else bars


def _by_asset(given: Answers, known: Collection[str]) -> dict[str, bool | None]:
    if not isinstance(given, Mapping):
        return {} if given is None else {"default": given}
    assets = match_assets(given, known) | {"default": "default"}
    if unknown := [name for name in given if name not in assets]:
        problem = f" names {unknown[0]!r}, which the data lacks. {suggest(unknown[0], known)}"
        raise OptionError("drop_suspects", problem)
    return {assets[name]: answer for name, answer in given.items()}


def jump_error(bars: Bars, jumps: list[Suspect], given: Answers) -> JumpError:
    """Ask what the jumps are, with answers that a shell and Hydra take as they are written."""
    assets = dict.fromkeys(bars.assets[each.asset] for each in jumps)
    keys = [re.sub(r"[^\w./-]", "_", asset, flags=re.ASCII) for asset in assets]
    if len(keys) > 10 or list(match_assets(keys, bars.assets).values()) != list(assets):
        keys = ["default"]

    def answer(is_split: bool) -> str:
        earlier = dict(given) if isinstance(given, Mapping) else {}
        pairs = (earlier | dict.fromkeys(keys, is_split)).items()
        listed = ",".join(
            f"{key}:{str(value).lower()}" for key, value in pairs if value is not None
        )
        return f"'data.drop_suspects={{{listed}}}'"

    is_newest = all(each.row == len(bars) - 1 for each in jumps)
    title = "A price jumps on the newest bar" if is_newest else "A price jumps and stays there"
    error = JumpError(
        f"{QualityIssue(title, [each.describe(bars) for each in jumps])} For a split or an error, "
        f"set {answer(True)}. For a real gain or loss, set {answer(False)}."
    )
    error.bars, error.is_newest = bars, is_newest
    return error


def without_filled_prices(bars: Bars) -> Bars:
    """Make gaps of the prices that were plainly forward-filled."""
    close, last = bars.array("close"), bars["close"].ffill().shift().to_numpy()
    repeats = close == last
    if bars.seed is not None or repeats.sum() < _LONG_RUN:
        return bars
    for name in (name for name in (*PRICES[:3], "volume") if name in bars):
        values, idle = bars.array(name), 0 if name == "volume" else close
        before = bars[name].ffill().shift().to_numpy()
        repeats &= np.isnan(values) | (values == idle) | (values == before)
    others_move = (np.abs(close - last) > 0).any(1)
    filled = np.zeros_like(repeats)
    for asset in np.flatnonzero(repeats.sum(0) >= _LONG_RUN):
        rows = np.flatnonzero(bars.priced[:, asset])
        filled[rows, asset] = _filled(close[rows, asset], repeats[rows, asset], others_move[rows])
    # A minute in which nothing moved is still a bar, and so is a day marked by a volume of zero.
    is_idle = bars.bar_size < clock.DAY or ("volume" in bars and bars.array("volume") == 0)
    filled &= others_move[:, None] | np.logical_not(is_idle)
    if not filled.any():
        return bars
    counts = zip(bars.assets, filled.sum(0), strict=True)
    cases = [f"{asset} ({counted(count, 'bar')})" for asset, count in counts if count]
    note = str(QualityIssue("Stale prices that were forward-filled, read as gaps", cases))
    bars = with_gaps(bars, filled)
    times = bars.times[np.flatnonzero(bars.priced.any(1))]
    return bars.with_times(times).replace(repairs=[*bars.repairs, note])


def _filled(close: np.ndarray, repeats: np.ndarray, others_move: np.ndarray) -> np.ndarray:
    """Mask the repeats of one asset's price that its tick size does not explain.

    A price that often rests on a tick also often moves twice by the same amount. One that hardly
    ever does is quoted too finely to repeat by chance.
    """
    quote = np.cumsum(~repeats) - 1  # for each bar, the number of the last fresh price
    sizes, waits = np.abs(np.diff(close[~repeats])), pd.Series(np.bincount(quote) - 1)
    if len(sizes) < _CHANGES:
        return np.zeros_like(repeats)
    ties = pd.Series(np.append([False] * 2, np.isclose(sizes[1:], sizes[:-1], 0.02, 0)))

    def around(flags: pd.Series, count: int) -> pd.Series:
        return flags.rolling(count, center=True).mean().ffill().bfill().fillna(flags.mean())

    if ties.mean() < 0.1 and repeats.mean() > 0.25 and (waits > 0).mean() > 0.15:
        return repeats  # weekends, or prices by the week or month
    is_fine = around(ties, 2 * _CHANGES) < 0.1
    is_sparse = (around(waits > 0, _CHANGES) >= 0.9).rolling(_CHANGES, 1, center=True).max() > 0
    is_long = np.bincount(quote, repeats & others_move) >= _LONG_RUN
    return repeats & (is_fine & (is_sparse | is_long)).to_numpy()[quote]


def check_bar_size(bars: Bars) -> None:
    """Refuse bars whose size changes over time, or from asset to asset within the day.

    Among daily bars, an asset with fewer prices just has gaps.
    """
    clocks = {"The data": bars.times}
    if bars.bar_size < clock.DAY:
        gappy = np.flatnonzero(~bars.priced.all(0))
        clocks |= {bars.assets[asset]: bars.times[bars.priced[:, asset]] for asset in gappy}
    check_clocks(clocks)


def check_clocks(clocks: Mapping[str, pd.DatetimeIndex]) -> None:
    """Refuse increasing times, named for a message, if they have bars of two sizes."""
    sizes = {name: _regular_sizes(times) for name, times in clocks.items() if len(times) > _BLOCK}
    if not (sizes := {name: found for name, found in sizes.items() if len(found)}):
        return
    shortest = min(min(found.min(), clock.bar_size(clocks[name])) for name, found in sizes.items())
    name = max(sizes, key=lambda name: sizes[name].max())
    longer, times = sizes[name][sizes[name] > 1.9 * shortest], clocks[name]
    if longer.empty or _BLOCK * longer.sum() < 0.02 * (times[-1] - times[0]):
        return
    size = longer.max().round("D") if longer.max() > 0.8 * clock.DAY else longer.max()
    where = clock.label(longer.index[int(longer.argmax())])
    length, remedy = clock.format_duration(size), "choose bars of one size with data.start"
    if not clock.whole_months(size):
        remedy = f"make them all alike with data.bar={length}, or {remedy}"
    raise UserError(
        f"{name} has bars of {length} at {where}, but other bars are of "
        f"{clock.format_duration(shortest)}. To trade them, {remedy}, data.end or data.assets."
    )


def _regular_sizes(times: pd.DatetimeIndex) -> pd.Series:
    """Return the bar size of each block of evenly spaced times, by the block's first time."""
    steps = np.diff(times.as_unit("us").to_numpy()).astype(float)
    blocks = steps[len(steps) % _BLOCK :].reshape(-1, _BLOCK)
    usual = np.sort(blocks)[:, _BLOCK // 2]
    ratios = blocks / usual[:, None]
    is_even = ((np.abs(ratios - 1) < 0.15).mean(1) >= 0.7) & (ratios.min(1) > 0.55)
    return pd.Series(pd.to_timedelta(usual, "us"), times[len(steps) % _BLOCK : -1 : _BLOCK])[
        is_even
    ]
