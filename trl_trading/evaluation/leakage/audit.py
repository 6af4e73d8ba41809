"""Finding look-ahead by altering later bars and watching for earlier changes.

It names the first part whose output changes, and goes on without that part, so that a later one
which only passes the leak on is not blamed. A strategy is audited as a market feature, since both
are tables computed from the bars.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchrl.envs import Compose

from trl_trading import keys
from trl_trading.data import Bars
from trl_trading.envs import SequentialEpisodes, TradingEnv
from trl_trading.envs.rules import Rule
from trl_trading.envs.transformed import TransformedTradingEnv
from trl_trading.evaluation.leakage.perturbation import (
    altered,
    columns_read,
    covering_cuts,
    cropped,
    disguised,
    holed,
    prices_alone,
    rare_cuts,
    winning_cuts,
)
from trl_trading.evaluation.leakage.probe import (
    SCHEME,
    Pipeline,
    Probe,
    is_table,
    leaves,
    parts_by_name,
)
from trl_trading.transforms import MarketFeature
from trl_trading.utils.parts import is_builtin

_MARGIN = 128  # rows that a cropped panel keeps after its cut, and before it beyond the warm-up
_CELLS = 4_000_000  # the budget of cells, over all the panels that calendar cuts are tried on
_MIN_CUTS = 16  # calendar cuts that are tried however large the panel is


@dataclass(frozen=True)
class Finding:
    kind: Literal["leak", "note"]
    message: str


class _Fault(NamedTuple):
    kind: Literal["leak", "random", "failure"]
    details: list[str]  # the keys that changed, or the error


class FeatureTable(NamedTuple):
    """`[time, asset or 1]` feature values to correlate with later returns.

    Attributes:
        sources: the columns, or "actions", that alone can have put look-ahead into the values.
    """

    name: str
    values: np.ndarray
    sources: tuple[str, ...] = ()


Shown = dict[str, np.ndarray]  # `[time, asset or 1, feature]` values by key


def part_label(name: str, kind: type) -> str:
    """Label a part for a finding, such as "transforms.mine (momentum)"."""
    return f"{name} ({kind.__name__})"


class Audit:
    """Alters the bars after each of many cut rows, and checks that nothing earlier changes.

    Args:
        env: on the training period, without transforms.
        pipeline: makes new transforms, by name. They are refitted on every altered panel.
    """

    def __init__(self, env: TradingEnv, pipeline: Pipeline) -> None:
        self.env, self.parts = env, parts_by_name(env, transforms := pipeline())
        whole = TransformedTradingEnv(
            env.replace(episodes=SequentialEpisodes()), Compose(*transforms.values())
        )
        whole.reset()  # the real bars come first, since a part may keep what it first computes
        self._first = int(whole.base_env.plan.starts[0])
        self._whole = Probe(env, pipeline, tuple(self.parts))
        self._kinds = {name: type(part) for name, part in self.parts.items()}
        if not is_builtin(env):  # a subclass is audited together with its scheme
            self._kinds[SCHEME] = type(env)
        self._own = [name for name, kind in self._kinds.items() if not is_builtin(kind)]
        self._are_tables = all(is_table(self.parts[name]) for name in self._own)
        self._real = cache(partial(self._shown, bars=env.bars))
        self._ignores_fields = cache(self._stays_the_same)
        self.columns = cache(self._columns)
        self._findings: dict[str, Finding] = {}
        self._settled: set[str] = set()  # parts that leak or are random, left out from then on

    def run(self, cuts: int, shipped: bool = True) -> list[Finding]:
        """Run the audit, and return at most one finding per part.

        Args:
            cuts: how many cuts to spread over the bars. More are added at missing values, where
                a back-fill shows, and across the calendar for the user's parts.
            shipped: audit the built-in parts too, not only the user's.
        """
        bars, low, high = self.env.bars, self._first + 1, len(self.env.bars) - 2
        for panel, cut in _spread_cuts(bars, low, self.env.period.stop, cuts):
            self._settle(self._whole if shipped else self._lean, panel, cut)
        # TorchRL's own transforms know neither the calendar nor the bars.
        homes = {type(leaf).__module__ for name in self._own for leaf in leaves(self.parts[name])}
        if low <= high and not all(home.startswith("torchrl.") for home in homes):
            self._defeat_caches(max(low, high - len(bars) // 10))
            self._cover_calendar(low, high)
        return list(self._findings.values())

    def tables(self) -> Iterator[FeatureTable]:
        """Yield the outputs of the user's parts that have not been found to leak.

        Altering the bars cannot change what a part loads from elsewhere, has kept in a cache, or
        reads in an extra column. Only values computed from the prices alone are already cleared.
        """
        for name in self._own:
            if name in self._findings and self._findings[name].kind == "leak":
                continue
            shown, read = self._real(name), self.columns(name)
            is_from_bars = self._is_from_bars(name, read)
            label = part_label(name, self._kinds[name])
            for values in shown.values() if read or not is_from_bars else ():
                for column in np.moveaxis(values, -1, 0):
                    yield FeatureTable(label, column.astype(float), read if is_from_bars else ())

    def columns_in_use(self) -> list[str]:
        """List the columns that the user's parts read."""
        return [*dict.fromkeys(column for name in self._own for column in self.columns(name))]

    def _columns(self, name: str) -> tuple[str, ...]:
        if name in self._settled or not (real := self._real(name)):
            return ()
        return tuple(
            columns_read(self.env.bars, lambda bars: _equal(real, self._shown(name, bars)))
        )

    @cached_property
    def _lean(self) -> Probe:
        """A probe of the user's parts, with the fewest built-in parts that they need to run."""
        if self._are_tables:
            return self._whole.only(self._own)
        costly = MarketFeature, Rule
        cheap = [name for name, part in self.parts.items() if not isinstance(part, costly)]
        for others in [SCHEME], cheap:
            with suppress(Exception):
                probe = self._whole.only([*self._own, *others])
                probe.watch(self.env.bars, len(self.env.bars) - 2)
                return probe
        return self._whole

    def _active(self, probe: Probe) -> Probe:
        if SCHEME in self._settled and not is_builtin(self.env):  # no part can run without it
            return probe.only([])
        return probe.only([name for name in probe.names if name not in self._settled])

    def _shown(self, name: str, bars: Bars) -> Shown:
        """Return the outputs of the part `name` on `bars`; empty if it cannot run on them."""
        with suppress(Exception):
            if all(map(is_table, leaves(self.parts[name]))):
                return self._whole.only([name]).features(bars)
            names = self._lean.names
            earlier = [each for each in names[: names.index(name)] if each not in self._settled]
            return self._lean.only([*earlier, name]).outputs(bars)
        return {}

    def _settle(self, probe: Probe, bars: Bars, cut: int) -> None:
        """Try a cut, and blame each fault on the first part with which it appears."""
        fit = self.env.period.fit
        # Statistics of the whole training period are allowed, so only later cuts test them.
        trial = partial(_trial, bars=bars, cut=cut, fit=fit if cut >= fit.stop - 1 else None)
        probe = self._active(probe)
        while probe.names and (fault := trial(probe)):
            name = probe.names[-1]
            for count, earlier in enumerate(probe.names[:-1], 1):
                if (found := trial(probe.only(probe.names[:count]))) and found.kind == fault.kind:
                    name, fault = earlier, found
                    break
            self._report(name, fault, bars.label(cut))
            probe = self._active(probe.without(name))

    def _report(self, name: str, fault: _Fault, time: str) -> None:
        who = part_label(name, self._kinds[name])
        if fault.kind == "failure":
            if not self._settled:  # otherwise it may only lack the input from a dropped part
                message = (
                    f"{who} is not fully audited for look-ahead, since it fails on the audit's "
                    f"perturbed bars with {fault.details[0]}. Make it work on any prices and gaps."
                )
                self._findings.setdefault(name, Finding("note", message))
            return
        # The likeliest source of the change, before the entries that follow from it.
        sources = [*(getattr(self.parts[name], "out_keys", None) or ()), "schedule", keys.ORDER]
        sources += [keys.POSITION, keys.REWARD, *fault.details]
        key = next(each for each in sources if each in fault.details)
        if fault.kind == "random":
            message = (
                f"{who} writes {key!r} at random, so it cannot be audited for look-ahead. Seed it."
            )
        else:
            message = (
                f"{who} leaks through {key!r}: up to {time} it changes when only later bars do. "
                "Compute it from each bar and earlier ones."
            )
        self._findings[name] = Finding("leak" if fault.kind == "leak" else "note", message)
        self._settled.add(name)

    def _cover_calendar(self, low: int, high: int) -> None:
        """Screen many cuts on cropped panels, and confirm each fault on the whole panel."""
        bars, lean = self.env.bars, self._lean
        features = [leaf for part in self.parts.values() for leaf in leaves(part)]
        warm_ups = [int(f.known.argmax()) for f in features if isinstance(f, MarketFeature)]
        length = max([self._first, *warm_ups]) + 2 * _MARGIN + 8 * self.env.decide_every
        cuts, wins = [], []
        for name in (name for name in self._own if name not in self._settled):
            shown = self._real(name)
            cuts += [cut for values in shown.values() for cut in rare_cuts(values, low, high)]
            wins += [cut for v in shown.values() for cut in winning_cuts(v, bars, low, high)]
            if self._are_tables and self._ignores_fields(name):
                lean = lean.without(name)  # cuts show nothing, and it may cache a cropped panel
        budget = _CELLS
        cuts = [*cuts[:8], *wins[:4], *covering_cuts(bars, low, high)]
        for count, cut in enumerate(dict.fromkeys(cuts)):
            probe = self._active(lean)
            if (budget <= 0 and count >= _MIN_CUTS) or not set(probe.names) & set(self._own):
                return
            start = max(min(cut + _MARGIN, len(bars)) - length, 0)
            short = cropped(bars, start, start + length)
            budget -= short.priced.size
            if _trial(probe, short, cut - start, confirm=False):
                self._settle(probe, bars, cut)
                budget -= bars.priced.size

    def _defeat_caches(self, cut: int) -> None:
        """Try a cut on panels that each have different times and lengths, so caches miss."""
        bars = self.env.bars
        for name in self._own:
            names = self._active(self._lean).names
            if name not in names:
                continue
            is_feature = is_table(self.parts[name])
            probe = self._lean.only([name] if is_feature else names[: names.index(name) + 1])
            with suppress(Exception):  # a part need not work in other centuries
                seen, changed = probe.watch(disguised(bars, 1), cut), set[str]()
                for up in True, False:
                    other = disguised(altered(bars, cut, up), 3 + up)
                    changed |= _differing(seen, probe.watch(other, cut))
                # Control: a part may depend on the year or the number of bars without leaking.
                controls = (probe.watch(disguised(bars, number), cut) for number in (2, 6))
                if changed and not any(_differing(seen, each) for each in controls):
                    self._report(name, _Fault("leak", sorted(changed)), bars.label(cut))
            if is_feature and name not in self._findings and self._is_fixed(name):
                message = (
                    f"{part_label(name, self._kinds[name])} is not fully audited for "
                    "look-ahead, since its values stay the same when the bars change. If it keeps "
                    "them in a cache, remove the cache. If it reads a file, give that file as "
                    "data.fields.NAME."
                )
                self._findings[name] = Finding("note", message)

    def _stays_the_same(self, name: str) -> bool:
        """Whether a part's outputs stay the same when every field of every bar is altered."""
        return _agree(self._real(name), self._shown(name, altered(self.env.bars, -1, up=True)))

    def _is_from_bars(self, name: str, columns: tuple[str, ...]) -> bool:
        """Whether a part computes its values from prices, times and `columns`, with no cache."""
        bars, shown = self.env.bars, self._real(name)
        if not _agree(shown, self._shown(name, prices_alone(bars, columns))):
            return False
        if not self._ignores_fields(name):
            return True
        return _agree(shown, self._shown(name, disguised(altered(bars, -1, up=True), 7)))

    def _is_fixed(self, name: str) -> bool:
        """Whether a feature's values come neither from the bars' fields nor from their times."""
        if not self._ignores_fields(name):
            return False
        shown = self._real(name)
        # On shifted times, cached values have the wrong length or match no row.
        later = self._shown(name, prices_alone(self.env.bars))
        return any(values.any() and not np.any(later.get(key, 0)) for key, values in shown.items())


def audit(env: TradingEnv, pipeline: Pipeline, cuts: int = 6) -> list[Finding]:
    """Audit every part of the env and the pipeline, and return the findings."""
    return Audit(env, pipeline).run(cuts)


def _trial(
    probe: Probe, bars: Bars, cut: int, fit: range | None = None, confirm: bool = True
) -> _Fault | None:
    """Return a fault if anything up to `cut` changes when the bars after it are altered.

    With `confirm` a change is tried again, to tell a leak from a part that is random.
    """
    try:
        seen = probe.watch(bars, cut, fit)
        for other in (altered(bars, cut, up) for up in (True, False)):
            if changed := _differing(seen, then := probe.watch(other, cut, fit)):
                repeats = [(seen, bars), (then, other)] if confirm else []
                random = {
                    k for was, b in repeats for k in _differing(was, probe.watch(b, cut, fit))
                }
                return _Fault(
                    "leak" if changed - random else "random", sorted(changed - random or changed)
                )
    except Exception as error:
        reason = (str(error).strip().splitlines() or [""])[0][:200].rstrip(".")
        return _Fault("failure", [f"{type(error).__name__}: {reason}"])
    return None


def _differing(one: dict[str, Tensor], other: dict[str, Tensor]) -> set[str]:
    def same(a: Tensor, b: Tensor) -> bool:
        return a.shape == b.shape and (
            a.equal(b) or torch.allclose(a, b, rtol=1e-6, atol=1e-9, equal_nan=True)
        )

    return {key for key, value in one.items() if key not in other or not same(value, other[key])}


def _agree(one: Shown, other: Shown) -> bool:
    """Whether `other` has the values of `one` on the rows that both have sampled."""
    if not one or one.keys() != other.keys():
        return False
    pairs = ((values, other[key][: len(values)]) for key, values in one.items())
    return all(a.shape == b.shape and (np.isclose(a, b) | np.isnan(a + b)).all() for a, b in pairs)


def _equal(one: Shown, other: Shown) -> bool:
    """Like `_agree`, and with the same values missing."""
    return _agree(one, other) and all(
        (np.isnan(v) == np.isnan(other[k])).all() for k, v in one.items()
    )


def _spread_cuts(bars: Bars, low: int, fitted: int, count: int) -> Iterator[tuple[Bars, int]]:
    """Yield cuts spread over the bars and at missing values, each with the panel to try it on."""
    high = len(bars) - 2
    # The offsets keep the cuts from all falling on the same hour or weekday.
    cuts = {low, *(np.linspace(fitted - 1, high, count + 1)[:-1].astype(int) + np.arange(count))}
    for name in bars.fields:
        missing = np.isnan(bars.array(name)) & (bars.priced | (name == "close"))
        returns = np.flatnonzero((missing[:-1] & ~missing[1:]).any(1))
        cuts |= set(returns[returns >= low][[0, -1]]) if (returns >= low).any() else set()
    for cut in sorted({int(cut) for cut in cuts if low <= cut <= high}):
        yield bars, cut
    if (cut := (fitted + high) // 2) > low:
        yield holed(bars, cut), cut
