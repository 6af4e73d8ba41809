"""Building an env from some of its parts, and recording their outputs."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor
from torchrl.envs import Compose, Transform

from trl_trading import keys
from trl_trading.data import Bars, Period
from trl_trading.envs import ActionScheme, SequentialEpisodes, TradingEnv
from trl_trading.envs.account import ORDER_KEYS
from trl_trading.envs.rules import Rule
from trl_trading.envs.transformed import TransformedTradingEnv, has_inverse
from trl_trading.transforms import MarketFeature, Normalize

Part: TypeAlias = ActionScheme | Rule | Transform
Pipeline = Callable[[], Mapping[str, Transform]]
SCHEME = "env"
_ACCOUNTS = 8  # accounts acting at random, so that each kind of action is likely to be tried
_DECISIONS = 6  # decisions that an account makes on its way to a cut
_SAMPLED_ROWS = 512  # rows sampled from a market feature, plus as many just before the cut
_SAMPLED_ACCOUNTS = 4096  # accounts, one per row, used to tabulate any other part
_HOOKS = ("observe", "gather", "_call", "_step", "_reset", "_inv_call")


def is_table(part: Part) -> bool:
    """Whether `part` is a market feature that only looks up its precomputed table."""
    kind = type(part)
    return isinstance(part, MarketFeature) and all(
        getattr(kind, hook) is getattr(MarketFeature, hook) for hook in _HOOKS
    )


def leaves(part: Part) -> Iterator[Part]:
    """Yield the part itself, or the transforms in it if it is a `Compose`."""
    if isinstance(part, Compose):
        for child in part:
            yield from leaves(child)
    else:
        yield part


def parts_by_name(env: TradingEnv, transforms: Mapping[str, Transform]) -> dict[str, Part]:
    """Name the scheme, the rules and the transforms, each ordered after the parts it can read."""
    rules = {f"rules[{index}]": rule for index, rule in enumerate(env.rules)}
    return {SCHEME: env.scheme, **rules, **transforms}


@dataclass(frozen=True)
class Probe:
    """A named subset of the parts of `env` and `pipeline`. A missing scheme becomes `Weights`."""

    env: TradingEnv
    pipeline: Pipeline
    names: tuple[str, ...]

    def only(self, names: Sequence[str]) -> "Probe":
        return replace(self, names=tuple(name for name in self.names if name in names))

    def without(self, name: str) -> "Probe":
        return self.only([each for each in self.names if each != name])

    def watch(self, bars: Bars, cut: int, fit: range | None = None) -> dict[str, Tensor]:
        """Record everything that the parts output up to the row `cut`, by key.

        Args:
            fit: the rows to fit statistics on. Without it they are fitted up to the cut, and
                `Normalize` is left out.
        """
        parts = self._parts(normalized=fit is not None)
        start = max(cut - _DECISIONS * self.env.decide_every, 0)
        period = Period("audited", start, cut + 1, fit or range(cut + 1))
        env = self._build(parts, bars, period, _ACCOUNTS, SequentialEpisodes())
        seen = {} if all(map(is_table, parts)) else _rollouts(env)
        recent = torch.arange(max(cut - _SAMPLED_ROWS, 0), cut + 1)
        rows = torch.cat([torch.linspace(0, cut, _SAMPLED_ROWS).long().clamp_max(cut), recent])
        for each in (leaf for part in parts for leaf in leaves(part)):
            if isinstance(each, MarketFeature):
                table = _newest(each, rows).flatten()
                seen[each.name] = torch.cat([seen.get(each.name, table[:0]).flatten(), table])
        return seen

    def features(self, bars: Bars) -> dict[str, np.ndarray]:
        """Return the `[time, asset or 1, feature]` tables of the last part's features, by key."""
        parts = self._parts(normalized=False)
        period = Period("audited", 0, len(bars), self.env.period.fit)
        self._build(parts, bars, period, 1, SequentialEpisodes())
        rows = torch.arange(len(bars))
        found = [each for each in leaves(parts[-1]) if isinstance(each, MarketFeature)]
        tables = {each.name: _newest(each, rows).numpy(force=True) for each in found}
        return {key: v if v.ndim == 3 else v[:, None] for key, v in tables.items()}

    def outputs(self, bars: Bars) -> dict[str, np.ndarray]:
        """Tabulate what any last part shows a new account on each recent row, like `features`.

        A scheme or an overlay shows the weights that it orders for one fixed action.
        """
        parts, last = self._parts(normalized=False), len(bars) - 1
        count = min(_SAMPLED_ACCOUNTS, 2**18 // len(bars.assets), last)
        period = Period("audited", last - count, last + 1, self.env.period.fit)
        env = self._build(parts, bars, period, count, SequentialEpisodes(count))
        base = env.base_env
        with torch.no_grad():
            first = env.reset()
            shown = {
                key: first.get(key, None) for key in getattr(parts[-1], "out_keys", None) or ()
            }
            if isinstance(parts[-1], ActionScheme):  # with the entries that a subclass adds
                shown = dict(first.select(*base.observation_spec.keys()))
            if isinstance(parts[-1], ActionScheme) or has_inverse(parts[-1]):
                torch.manual_seed(0)
                action = (spec := env.action_spec)[0].rand((64,)).amax(0)
                first.set(env.action_key, action.expand(spec.shape).clone())
                quantity = base.orders(env.transform.inv(first)).quantity
                shown[keys.ORDER] = (quantity * base.state.price / base.state.equity)[..., None]
        tables, rows = {}, base.state.bar.numpy(force=True)
        for key, value in shown.items():
            if value is not None and value.is_floating_point() and key not in keys.LEDGER:
                value = value[:, :, -1] if value.ndim == 4 else value
                width = value.shape[1] if value.shape[1:2] == (len(bars.assets),) else 1
                values = value.float().reshape(count, width, -1).numpy(force=True)
                tables[str(key)] = np.full((len(bars), *values.shape[1:]), np.nan, np.float32)
                tables[str(key)][rows] = values
        return tables

    def _parts(self, normalized: bool) -> list[Part]:
        parts = parts_by_name(self.env, self.pipeline())
        chosen = [parts[name] for name in self.names]
        return [each for each in chosen if normalized or not isinstance(each, Normalize)]

    def _build(
        self,
        parts: list[Part],
        bars: Bars,
        period: Period,
        accounts: int,
        episodes: SequentialEpisodes,
    ) -> TransformedTradingEnv:
        # An asset that is held may have no price on these bars, so accounts start in cash.
        base = self.env.replace(
            bars=bars,
            period=period,
            scheme=next((each for each in parts if isinstance(each, ActionScheme)), None),
            rules=[each for each in parts if isinstance(each, Rule)],
            account=replace(self.env.account, holdings=None, cash=max(self.env.account.cash, 1e4)),
            episodes=episodes,
            num_envs=accounts,
        )
        transforms = [each for each in parts if isinstance(each, Transform)]
        torch.manual_seed(0)
        env = TransformedTradingEnv(base, Compose(*transforms).to(base.device))
        _ = env.observation_spec  # builds the tables
        return env


def _rollouts(env: TransformedTradingEnv) -> dict[str, Tensor]:
    """Step at random to the end of the period, recording every entry and the orders placed."""
    base, records = env.base_env, dict[str, list[Tensor]]()
    with torch.no_grad():
        step = env.reset()
        for left in range(math.ceil(base.plan.length / base.decide_every), -1, -1):
            step = env.rand_action(step)
            entries = dict(step.flatten_keys().items())
            if left:
                after = env.step(step)
                entries[keys.REWARD], step = after.get(("next", keys.REWARD)), env.step_mdp(after)
            else:  # what the scheme and the overlays make of an action at the cut itself
                entries |= zip(ORDER_KEYS, base.orders(env.transform.inv(step)), strict=True)
                entries |= _schedules(base)
            for key, value in entries.items():
                if isinstance(value, Tensor):
                    records.setdefault(key, []).append(value.flatten().clone())
    return {key: torch.cat(values) for key, values in records.items()}


def _schedules(env: TradingEnv) -> dict[str, Tensor]:
    """Return the rules' schedules for holding no position, up to the end of the period."""
    schedules = [when for rule in env.rules for when in rule.schedule(env.bars, env.account)]
    rows = [np.asarray(when)[: env.period.stop].ravel() for when in schedules if when is not None]
    return {"schedule": torch.from_numpy(np.concatenate(rows))} if rows else {}


def _newest(feature: MarketFeature, rows: Tensor) -> Tensor:
    """Return the feature at `rows`, without the earlier bars of its window."""
    parts = (feature.gather(part) for part in rows.to(feature.env.device).split(256))
    return torch.cat([part[:, :, -1].clone() if feature.window else part for part in parts])
