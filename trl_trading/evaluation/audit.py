"""Finding look-ahead by changing the future."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchrl.envs import Compose

from trl_trading import keys
from trl_trading.data import Bars
from trl_trading.envs import Pieces, TradingEnv
from trl_trading.envs.lean import LeanEnv
from trl_trading.evaluation.perturbation import altered, cropped, disguised, holed
from trl_trading.evaluation.probe import (
    Pipeline,
    Probe,
    is_own,
    is_table,
    leaves,
    named_parts,
)
from trl_trading.evaluation.subsets import covering_cuts
from trl_trading.transforms import MarketFeature

_MARGIN = 128  # rows of a cropped panel after its cut, and before it beyond the parts' warm-up
_CELLS = 4_000_000  # in all the panels that the calendar's cuts are tried on
_FEWEST_CUTS = 16  # of those, however large the panel


@dataclass(frozen=True)
class Finding:
    kind: Literal["leak", "note"]
    message: str


class _Fault(NamedTuple):
    kind: Literal["leak", "random", "failure"]
    details: list[str]  # the keys that changed, or the error


Trial = Callable[[Probe], _Fault | None]


def label(name: str, kind: type) -> str:
    """What a finding calls a part, such as "transforms.mine (momentum)"."""
    return f"{name} ({kind.__name__})"


class Audit:
    """Alters the bars after each of many cuts, and compares all that comes before the cut.

    Args:
        env: on the training period, without transforms.
        pipeline: makes new transforms, by name. They are fitted again on every altered panel.
    """

    def __init__(self, env: TradingEnv, pipeline: Pipeline) -> None:
        self.env, self.parts = env, named_parts(env, transforms := pipeline())
        whole = LeanEnv(env.replace(episodes=Pieces()), Compose(*transforms.values()))
        whole.reset()  # the real bars come first, since a part may keep what it first computes
        self._first = int(whole.base_env.plan.starts[0])
        self._whole = Probe(env, pipeline, tuple(self.parts))
        self._own = [name for name, part in self.parts.items() if is_own(type(part))]
        self._findings: dict[str, Finding] = {}
        self._settled: set[str] = set()  # parts that leak or are random, left out from then on

    def run(self, cuts: int, shipped: bool = True) -> list[Finding]:
        """At most one finding for each part.

        Args:
            cuts: how many to spread over the bars. More are put where a value is missing, since
                that is where a back-fill shows, and all over the calendar for the user's parts.
            shipped: audit the parts that ship too, and not only the user's.
        """
        bars, low, high = self.env.bars, self._first + 1, len(self.env.bars) - 2
        for panel, cut in _spread_cuts(bars, low, self.env.period.stop, cuts):
            self._settle(self._whole if shipped else self._lean, panel, cut)
        if self._own and low <= high:
            self._defeat_caches(max(low, high - len(bars) // 10))
            self._cover_calendar(low, high)
        return list(self._findings.values())

    def tables(self) -> Iterator[tuple[str, np.ndarray]]:
        """The `[time, asset or 1]` values that the user's parts show, if not yet found to leak.

        Numbers that a part has from elsewhere, or has kept, are the same on altered bars.
        """
        for name in self._own:
            if name not in self._findings or self._findings[name].kind == "note":
                for values in self._shown(name, self.env.bars).values():
                    for column in np.moveaxis(values, -1, 0):
                        yield label(name, type(self.parts[name])), column.astype(float)

    @cached_property
    def _lean(self) -> Probe:
        """The user's parts, with the fewest kinds of shipped ones that they can run beside."""
        own = self._whole.only(self._own)
        if all(is_table(self.parts[name]) for name in self._own):
            return own
        cheap = [name for name, part in self.parts.items() if not isinstance(part, MarketFeature)]
        for probe in own, self._whole.only([*self._own, *cheap]):
            with suppress(Exception):
                probe.watch(self.env.bars, len(self.env.bars) - 2)
                return probe
        return self._whole

    def _active(self, probe: Probe) -> Probe:
        return probe.only([name for name in probe.names if name not in self._settled])

    def _shown(self, name: str, bars: Bars) -> dict[str, np.ndarray]:
        """Empty if the part cannot run on `bars`."""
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
            probe = probe.without(name)

    def _report(self, name: str, fault: _Fault, time: str) -> None:
        who = label(name, type(self.parts[name]))
        if fault.kind == "failure":
            if not self._settled:  # else it may only lack what a part that was left out gave it
                message = (
                    f"{who} is not fully audited for look-ahead, since it fails on the audit's "
                    f"altered bars with {fault.details[0]}. Let it work on any prices and gaps."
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
        """Screen many cuts on short panels. Only the whole panel can confirm a fault."""
        bars = self.env.bars
        features = [leaf for part in self.parts.values() for leaf in leaves(part)]
        warm_ups = [int(f.known.argmax()) for f in features if isinstance(f, MarketFeature)]
        before = max([self._first, *warm_ups]) + _MARGIN + 8 * self.env.decide_every
        budget, cuts = _CELLS, covering_cuts(bars, low, high)
        for count, cut in enumerate(cuts):
            probe = self._active(self._lean)
            if (budget <= 0 and count >= _FEWEST_CUTS) or not set(probe.names) & set(self._own):
                return
            start = max(cut - before, 0)
            short = cropped(bars, start, cut + _MARGIN)
            budget -= short.priced.size
            if _trial(probe, short, cut - start, confirm=False):
                self._settle(probe, bars, cut)
                budget -= bars.priced.size

    def _defeat_caches(self, cut: int) -> None:
        """Try a cut on panels that each have their own times and length."""
        bars = self.env.bars
        panels = [disguised(bars, 1), disguised(bars, 2)]
        panels += [disguised(altered(bars, cut, up), 3 + up) for up in (True, False)]
        for name in self._own:
            names = self._active(self._lean).names
            if name not in names:
                continue
            is_feature = is_table(self.parts[name])
            probe = self._lean.only([name] if is_feature else names[: names.index(name) + 1])
            with suppress(Exception):  # a part need not work in other centuries
                seen, again, *others = (probe.watch(panel, cut) for panel in panels)
                changed = set().union(*(_differing(seen, other) for other in others))
                if changed and not _differing(seen, again):
                    self._report(name, _Fault("leak", sorted(changed)), bars.label(cut))
            if is_feature and name not in self._findings and self._ignores_bars(name):
                message = (
                    f"{label(name, type(self.parts[name]))} is not fully audited for look-ahead, since "
                    "its values stay the same when the bars change. If it keeps them in a cache, "
                    "remove the cache: a feature is computed only once."
                )
                self._findings[name] = Finding("note", message)

    def _ignores_bars(self, name: str) -> bool:
        """Whether a feature's values come neither from the bars' fields nor from their times."""
        bars = self.env.bars
        other = altered(bars, -1, up=False)
        moved = cropped(disguised(other, 5), 1, len(bars) + 5)
        real, changed, later = (self._shown(name, each) for each in (bars, other, moved))
        if not real or not all(np.array_equal(real[key], changed.get(key, [])) for key in real):
            return False
        # On other times, kept values have the wrong length or match no row.
        return any(values.any() and not np.any(later.get(key, 0)) for key, values in real.items())


def audit(env: TradingEnv, pipeline: Pipeline, cuts: int = 6) -> list[Finding]:
    """The findings of an `Audit` of every part."""
    return Audit(env, pipeline).run(cuts)


def _trial(
    probe: Probe, bars: Bars, cut: int, fit: range | None = None, confirm: bool = True
) -> _Fault | None:
    """Whether anything up to `cut` changes with the bars after it.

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


def _spread_cuts(bars: Bars, low: int, fitted: int, count: int) -> Iterator[tuple[Bars, int]]:
    """Cuts, each with the panel to try it on."""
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
