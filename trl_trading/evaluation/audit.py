"""Finding look-ahead by changing the future."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torchrl.envs import Compose, Transform

from trl_trading import keys
from trl_trading.data import Bars, Period
from trl_trading.data.bars import PRICES
from trl_trading.envs import Pieces, TradingEnv
from trl_trading.envs.lean import LeanEnv
from trl_trading.envs.state import ORDER_KEYS
from trl_trading.transforms import MarketFeature, Normalize

_DECISIONS = 6  # that an account makes on its way to a cut
_SAMPLED_ROWS = 512  # of a market feature, beside as many just before the cut
_TILT = {"open": 0.7, "high": 1.2, "low": 0.8, "close": 1.4}  # the next bar rises, or falls
_LEDGER = {keys.CASH, keys.EQUITY}  # they change only along with the positions

Pipeline = Callable[[], Mapping[str, Transform]]


@dataclass(frozen=True)
class Finding:
    kind: Literal["leak", "note"]
    message: str


def audit(env: TradingEnv, pipeline: Pipeline, cuts: int = 6) -> list[Finding]:
    """Alter the bars after each of several cuts, and compare all that comes before it.

    Args:
        env: on the training period, without transforms.
        pipeline: makes new transforms, by name. They are fitted again on every altered panel.
        cuts: how many to spread over the bars. More are put where a value is missing, since that
            is where a back-fill shows.
    """
    probe = LeanEnv(env.replace(episodes=Pieces()), Compose(*pipeline().values()))
    probe.reset()
    first = int(probe.base_env.plan.starts[0])
    leaks: dict[tuple[str, str], Finding] = {}
    for bars, cut in _trials(env.bars, first, env.period.stop, cuts):
        trial = _Trial(env, pipeline, cut)
        seen = trial.watch(bars)
        for altered in (_altered(bars, cut, up) for up in (True, False)):
            changed = _differing(seen, trial.watch(altered))
            if changed - {key for _, key in leaks} - _LEDGER:
                for name, key, finding in trial.blame(bars, altered):
                    leaks.setdefault((name, key), finding)
    return list(leaks.values())


@dataclass(frozen=True)
class _Trial:
    env: TradingEnv
    pipeline: Pipeline
    cut: int

    def watch(self, bars: Bars, count: int | None = None) -> dict[str, Tensor]:
        """Everything that the first `count` transforms give up to the cut."""
        transforms = list(self.pipeline().values())[:count]
        fit = self.env.period.fit
        if self.cut < fit.stop - 1:
            # Statistics of the whole training period are allowed, so only later cuts test them.
            transforms = [each for each in transforms if not isinstance(each, Normalize)]
            fit = range(fit.start, self.cut + 1)
        start = max(self.cut - _DECISIONS * self.env.decide_every, 0)
        base = self.env.replace(
            bars=bars,
            period=Period("audited", start, self.cut + 1, fit),
            broker=replace(self.env.broker, holdings=None),
            episodes=Pieces(),
            num_envs=2,
        )
        env = LeanEnv(base, Compose(*transforms).to(base.device))
        torch.manual_seed(0)
        with torch.no_grad():
            steps = env.rollout(_DECISIONS, break_when_any_done=False)
            last = env.reset()
            for _ in range(math.ceil(base.plan.length / base.decide_every)):
                last = env.step_mdp(env.rand_step(last))
            # What overlays make of an action at the cut itself.
            orders = base.orders(env.transform.inv(env.rand_action(last)))
        seen = {key: v for key, v in zip(ORDER_KEYS, orders, strict=True) if v is not None}
        for part in steps.exclude("next"), steps.get("next"):
            for key, value in part.flatten_keys().items():
                seen[key] = torch.cat([seen[key], value], 1) if key in seen else value
        recent = torch.arange(max(self.cut - _SAMPLED_ROWS, 0), self.cut + 1)
        rows = torch.cat([torch.linspace(0, self.cut, _SAMPLED_ROWS).long(), recent])
        for each in transforms:
            if isinstance(each, MarketFeature):
                table = each.gather(rows.clamp_max(self.cut).to(base.device))
                seen[each.name] = torch.cat([seen.get(each.name, table).flatten(), table.flatten()])
        return seen

    def blame(self, bars: Bars, altered: Bars) -> Iterator[tuple[str, str, Finding]]:
        """Add the transforms one at a time, to see with which of them each key starts to change."""
        earlier = set(_LEDGER)
        for count, (name, transform) in enumerate(self.pipeline().items(), 1):
            seen = self.watch(bars, count)
            changed = _differing(seen, self.watch(altered, count))
            random = _differing(seen, self.watch(bars, count)) if changed else set()
            who = f"{name} ({type(transform).__name__})"
            for key in sorted(changed - earlier):
                if key in random:
                    message = f"{who} writes {key!r} at random, so it cannot be audited. Seed it."
                else:
                    message = (
                        f"{who} leaks through {key!r}: up to {bars.label(self.cut)} it changes "
                        "when only later bars do. Compute it from each bar and earlier ones."
                    )
                yield name, key, Finding("note" if key in random else "leak", message)
            earlier |= changed


def _differing(one: dict[str, Tensor], other: dict[str, Tensor]) -> set[str]:
    def same(a: Tensor, b: Tensor) -> bool:
        return a.shape == b.shape and torch.allclose(a, b, rtol=1e-6, atol=1e-9, equal_nan=True)

    return {key for key, value in one.items() if key not in other or not same(value, other[key])}


def _trials(bars: Bars, first: int, fitted: int, count: int) -> Iterator[tuple[Bars, int]]:
    """Cuts, each with the panel to try it on."""
    low, high = first + 1, len(bars) - 2
    # The offsets keep the cuts from all falling on the same hour or weekday.
    cuts = {low, *(np.linspace(fitted - 1, high, count + 1)[:-1].astype(int) + np.arange(count))}
    for name in bars.fields:
        missing = np.isnan(bars.array(name)) & (bars.priced | (name == "close"))
        returns = np.flatnonzero((missing[:-1] & ~missing[1:]).any(1))
        cuts |= set(returns[returns >= low][[0, -1]]) if (returns >= low).any() else set()
    for cut in sorted({int(cut) for cut in cuts if low <= cut <= high}):
        yield bars, cut
    if (cut := (fitted + high) // 2) > low:
        holed = {name: bars.array(name).copy() for name in bars.fields}
        for name, values in holed.items():
            if name not in PRICES:
                values[cut] = np.nan
            if len(bars.assets) > 1:
                values[cut, bars.priced[cut].argmax()] = np.nan
        yield bars.with_fields(holed), cut


def _altered(bars: Bars, cut: int, up: bool) -> Bars:
    """The same bars up to `cut`. After it prices jump and wander, and other fields are jumbled."""
    rng = np.random.default_rng(cut + up)
    shape = (len(bars) - cut - 1, len(bars.assets))
    factor = rng.uniform(1.5, 3, shape[1]) * rng.uniform(0.9, 1.1, shape)
    fields = {name: bars.array(name).copy() for name in bars.fields}
    for name, values in fields.items():
        future = values[cut + 1 :]
        if name in PRICES:
            # Each price moves by itself too, or the ratios within a bar would not change.
            own = factor * rng.uniform(0.8, 1.25, shape) * _TILT[name]
            future *= own if up else 1 / own
        elif len(known := values[~np.isnan(values)]):
            others = rng.choice(known, shape)
            others[0] = known.max() if up else known.min()
            future[...] = np.where(np.isnan(future), np.nan, others)
        if not up and shape[1] > 1:
            future[1:, -1] = np.nan  # a delisting
    return bars.with_fields(fields)
