"""Why a policy trades: permutation importance, partial dependence and rank correlations."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import Compose, EnvBase, Transform

from trl_trading import keys
from trl_trading.data import Bars, Period, clock
from trl_trading.envs import SequentialEpisodes, TradingEnv
from trl_trading.envs.transformed import TransformedTradingEnv, frozen_clone, pipeline, trading_env
from trl_trading.evaluation.costs import profit_by_group
from trl_trading.evaluation.result import AGENT, Result, benchmark_returns
from trl_trading.evaluation.runner import run_episode
from trl_trading.ledger.types import equity_divisor
from trl_trading.policies.agent import Agent
from trl_trading.stats.metrics import exposures
from trl_trading.strategies import Forecast
from trl_trading.strategies.agents import StrategyAgent
from trl_trading.transforms import (
    AccountHistory,
    AccountState,
    Feedback,
    Flatten,
    MarketFeature,
    Normalize,
    Observation,
)
from trl_trading.transforms.base import TradingTransform
from trl_trading.transforms.rewards import growth

HORIZONS = (1, 5, 21, 63)
_DECISIONS_PER_PIECE, _BLOCK, _BINS = 126, 21, 12
_VALUES = 2**24  # of observations that one rollout keeps, which bounds its time and memory
_CELLS = 100_000  # that a correlation is computed from
_CURVES, _REPEATS, _DECISIONS_PER_TRIAL = 4, 3, 2 * _BLOCK


class Input(NamedTuple):
    """One input of a policy: an observation, or one `channel` of its last axis."""

    label: str
    key: str
    channel: slice


@dataclass(frozen=True)
class Effect:
    """What permuting one input does.

    Attributes:
        position: the mean sum of the changes in the weights.
        profit: the fall in the mean yearly return.
        curve: the mean `weight` at each `value` of the input, once that is unrelated to the rest.
        slopes: for each trial, the sign of the weight's covariance with it.
    """

    position: float
    profit: float
    curve: pd.DataFrame
    slopes: np.ndarray


def policy_effects(
    agent: Agent, env: EnvBase, period: Period, repeats: int, held: pd.DataFrame | None = None
) -> dict[str, Effect]:
    """Permute each input in blocks of decisions and among the assets, and trade `period` again.

    The period is cut into pieces, which run as parallel accounts with one set for each permutation.

    Args:
        held: the weights of a back-test of the period, which each piece then starts from.
    """
    _ = env.observation_spec  # which makes the transforms compute their tables
    base, inputs = trading_env(env), list(_inputs(env))
    if not inputs:
        return {}
    shapes = {each.key: env.observation_spec[each.key].shape[1:] for each in inputs}
    decisions = max((period.stop - period.start) // base.decide_every, 1)
    length = min(decisions, _DECISIONS_PER_PIECE)
    size = length * sum(shape.numel() for shape in shapes.values()) + 1
    pieces = max(min(decisions // length, _VALUES // (size * repeats * len(inputs))), 1)
    stop = min(period.start + pieces * length * base.decide_every + 1, period.stop)
    part = Period(period.name, period.start, stop, period.fit)

    def rollout(sets: int, *shufflers: _Shuffler) -> list[TensorDictBase]:
        own = base.replace(period=part, episodes=SequentialEpisodes(pieces), num_envs=sets * pieces)
        transforms = []
        for each in pipeline(env):
            transforms += [
                frozen_clone(each),
                *(s for s in shufflers if s.key in (each.out_keys or ())),
            ]
            shufflers = tuple(s for s in shufflers if s not in transforms)
        whole = TransformedTradingEnv(own, Compose(*transforms))
        if held is not None:
            _open_with(own, held)
        return run_episode(whole, agent)

    recorders = [_Shuffler(key) for key in shapes]
    steps = rollout(1, *recorders)
    weights, returns = _outcome(base, steps)
    rows = torch.stack([step.get(keys.BAR) for step in steps]).numpy(force=True)
    investable = torch.as_tensor(base.market.investable[rows], device=weights.device)[:, None]
    always = np.flatnonzero(base.market.investable[part.start : part.stop].all(0))
    seen, rng, effects = (
        {r.key: torch.stack(r.seen) for r in recorders},
        np.random.default_rng(0),
        {},
    )
    together = max(_VALUES // (size * pieces * repeats), 1)
    for first in range(0, len(inputs), together):
        chosen = inputs[first : first + together]
        sets = [
            (each, _permuted(seen[each.key][..., each.channel], always, base, rng))
            for each in chosen
            for _ in range(repeats)
        ]
        shufflers = [_Shuffler(key, sets) for key in {each.key for each in chosen}]
        outcome = _outcome(base, rollout(len(sets), *shufflers))
        moved, earned = (each.unflatten(1, (len(chosen), repeats, pieces)) for each in outcome)
        for number, each in enumerate(chosen):
            shown = torch.stack([v for i, v in sets if i is each], 1)[: len(moved)]
            lost = (returns[:, None] - earned[:, number]).mean().item()
            effects[each.label] = Effect(
                (moved[:, number] - weights[:, None]).abs().sum(-1).mean().item(),
                lost * base.bars.bars_per_year / base.decide_every,
                *_response(env, each, shown, moved[:, number], weights[:, None], investable),
            )
    return effects


def _open_with(env: TradingEnv, held: pd.DataFrame) -> None:
    """Give each account the weights of its first bar, for the next reset to keep."""
    env.reset()
    state = env.state
    weights = held.reindex(env.bars.times[state.bar.numpy(force=True)], fill_value=0.0)
    value = env.market.tensor(weights.to_numpy()) * state.equity
    cash = state.equity - value.sum(-1, keepdim=True) * (not env.account.futures)
    entry = None if state.entry is None else state.price
    position = (value / state.price).nan_to_num()
    env.adopt(state._replace(position=position, cash=cash, entry=entry))
    env.carries_over, env.starts_new = True, not value.any()


class _Shuffler(TradingTransform):
    """Records an observation, or replaces parts of it, with one set of accounts for each."""

    def __init__(self, key: str, sets: list[tuple[Input, Tensor]] | None = None) -> None:
        super().__init__()
        self.key, self.sets, self.seen = key, sets, list[Tensor]()
        self._steps = 0

    def _call(self, step: TensorDictBase) -> TensorDictBase:
        value, time = step.get(self.key).clone(), self._steps
        self._steps += 1
        if self.sets is None:
            self.seen.append(value)
        for accounts, (each, shown) in zip(
            value.chunk(len(self.sets or ()) or 1), self.sets or (), strict=False
        ):
            if each.key == self.key:
                accounts[..., each.channel] = shown[time]
        return step.set(self.key, value)

    def _reset(self, tensordict: TensorDictBase, fresh: TensorDictBase) -> TensorDictBase:
        return self._call(fresh)


def _inputs(env: EnvBase) -> Iterator[Input]:
    for each in pipeline(env):
        if isinstance(each, MarketFeature) and not each.pairwise and each.shape[-1] <= 32:
            for index, label in enumerate(each.labels(each.shape[-1])):
                yield Input(label, each.name, slice(index, index + 1))
        elif _adds_an_input(each, env):
            yield from (Input(key, key, slice(None)) for key in each.out_keys)


def _adds_an_input(transform: Transform, env: EnvBase) -> bool:
    """Whether a transform writes observations, other than from those that are there already.

    The agent's own positions and actions follow from the other inputs, and so explain nothing.
    """
    if isinstance(transform, Observation | Feedback):
        return not isinstance(transform, Flatten | AccountState | AccountHistory | Feedback)
    specs, written = env.observation_spec, transform.out_keys or ()
    is_new = not transform.in_keys and not isinstance(transform, TradingTransform)
    return is_new and all(k in specs.keys() and specs[k].dtype.is_floating_point for k in written)  # noqa: SIM118


def _block_order(length: int, rng: np.random.Generator) -> np.ndarray:
    size = max(min(_BLOCK, length // 6), 1)
    blocks = np.split(np.roll(np.arange(length), -rng.integers(length)), range(size, length, size))
    return np.concatenate([blocks[index] for index in rng.permutation(len(blocks))])


def _permuted(
    values: Tensor, always: np.ndarray, env: TradingEnv, rng: np.random.Generator
) -> Tensor:
    """Shuffle `[step, piece, ...]` values in blocks of time, and among the `always` assets."""
    series = values.transpose(0, 1).flatten(0, 1)
    series = series[_block_order(len(series), rng)]
    if series.ndim > 2 and series.shape[1] == len(env.bars.assets):
        series[:, always] = series[:, rng.permutation(always)]
    return series.unflatten(0, values.shape[1::-1]).transpose(0, 1)


def _outcome(env: TradingEnv, steps: list[TensorDictBase]) -> tuple[Tensor, Tensor]:
    """Return the `[step, account, asset]` weights that each step led to, and its returns."""
    weights, returns = [], []
    for step in steps:
        after = step.get("next")
        value = after.get(keys.POSITION) * env.market.close[after.get(keys.BAR)]
        weights.append(value / equity_divisor(after.get(keys.EQUITY)))
        returns.append(growth(step, after)[:, 0] - 1)
    return torch.stack(weights), torch.stack(returns)


def _response(
    env: EnvBase, of: Input, shown: Tensor, weights: Tensor, usual: Tensor, investable: Tensor
) -> tuple[pd.DataFrame, np.ndarray]:
    """Relate `[step, repeat, piece, ...]` values of an input to the weights that followed.

    An asset that is not `investable` is left out, since its inputs are only placeholders.
    """
    values = shown[..., 0]
    if values.ndim > 3 and values.shape[3] == weights.shape[3]:
        values = values.flatten(4)[..., -1] if values.ndim > 4 else values  # a window's newest
        weights = weights.where(investable, torch.nan)
    else:
        values = values.reshape(*values.shape[:3], -1)[..., -1]
        weights, usual = weights.sum(-1), usual.sum(-1)
    scalers = (each for each in pipeline(env) if isinstance(each, Normalize))
    if (scaler := next((each for each in scalers if of.key in each.statistics), None)) is not None:
        mean, deviation = scaler.statistics[of.key][:, of.channel][:, 0].tolist()
        values = values * deviation + mean
    change = weights - usual  # which leaves out what the other inputs do
    trials = (v.movedim(0, 2).flatten(0, 1).numpy(force=True) for v in (values, change))
    return _binned(*(v.numpy(force=True) for v in (values, weights, usual))), _slopes(*trials)


def _slopes(values: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """Return the sign of each trial's covariance, from `[permutation, time, ...]` arrays."""
    count = max(values.shape[1] // _DECISIONS_PER_TRIAL, 1)
    parts = ([p for run in each for p in np.array_split(run, count)] for each in (values, changes))
    pairs = zip(*parts, strict=True)
    known = ((x[ok], y[ok]) for x, y in pairs if (ok := np.isfinite(x + y)).any())
    return np.sign([((x - x.mean()) * y).sum() for x, y in known])


def _binned(values: np.ndarray, weights: np.ndarray, usual: np.ndarray) -> pd.DataFrame:
    """Return the mean weight in each bin of `values`.

    The `usual` weights, without the permutation, are a control variate for the other inputs.
    """
    columns = np.stack(np.broadcast_arrays(values, weights, usual), -1, dtype=float)
    table = pd.DataFrame(columns.reshape(-1, 3), columns=["value", "weight", "usual"]).dropna()
    table = table.iloc[:: len(table) // _CELLS + 1]
    edges = np.unique(table["value"].quantile(np.linspace(0, 1, _BINS + 1)[1:-1]))
    bins = edges.searchsorted(table["value"])
    means, centred = table.groupby(bins).mean(), table - table.groupby(bins).transform("mean")
    products = centred.mul(centred["usual"], axis="index").groupby(bins).sum()
    slope = (products["weight"] / products["usual"]).fillna(0).clip(0, 1)
    means["weight"] -= slope * (means["usual"] - table["usual"].mean())
    return means[["value", "weight"]].reset_index(drop=True)


def forecast_effects(
    strategy: Forecast, bars: Bars, period: Period, repeats: int
) -> dict[str, Effect]:
    """Permute each input of a fitted forecast. Its profit here is before costs."""
    start = max(period.start - 10 * strategy.horizon, 0)
    bars, rows = bars.head(period.stop), slice(period.start, period.stop - 1)
    inputs, rng = strategy.inputs(bars), np.random.default_rng(0)
    later = (
        bars["close"].pct_change().shift(-1 if "open" in bars else -2).fillna(0).to_numpy()[rows]
    )
    always = np.flatnonzero(bars.investable[rows].all(0))

    def weights(of: np.ndarray) -> np.ndarray:
        return strategy.weights_from(of, bars, start).fillna(0).to_numpy()[rows]

    usual, effects, labels = weights(inputs), {}, np.array(strategy.labels(bars))
    for label in dict.fromkeys(labels.tolist()):
        shown, moved, own = [], [], np.flatnonzero(labels == label)
        for _ in range(repeats):
            values = inputs[rows][..., own][_block_order(len(usual), rng)]
            values[:, always] = values[:, rng.permutation(always)]
            altered = inputs.copy()
            altered[rows][..., own] = values
            shown.append(values[..., -1])
            moved.append(weights(altered))
        change = np.array(moved) - usual
        effects[label] = Effect(
            float(np.abs(change).sum(-1).mean()),
            float(-(change * later).sum(-1).mean() * bars.bars_per_year),
            _binned(np.array(shown), np.array(moved), usual),
            _slopes(np.array(shown), change),
        )
    return effects


def rank_correlations(features: list[MarketFeature], bars: Bars, period: Period) -> pd.DataFrame:
    """Return each feature's rank correlation with the returns over the next `HORIZONS` bars.

    All assets and bars of `period` are pooled. A return that ends after it is left out.
    """
    bars = bars.head(period.stop)
    cells = np.flatnonzero((bars.priced & bars.members)[period.start :])
    rows, assets = np.divmod(cells[:: math.ceil(len(cells) / _CELLS) or 1], len(bars.assets))
    rows, close = rows + period.start, bars["close"]
    later = pd.DataFrame({h: (close.shift(-h) / close).to_numpy()[rows, assets] for h in HORIZONS})
    found = {}
    for feature in (each for each in features if not each.pairwise):
        table = feature.table(bars)
        values = table[rows, assets] if table.ndim == 3 else table[rows]
        for label, column in zip(feature.labels(values.shape[1]), values.T, strict=True):
            both = later.assign(own=column).rank()
            found[label] = both.corr(min_periods=30)["own"][list(HORIZONS)]
    return pd.DataFrame(found, list(HORIZONS)).T


@dataclass(frozen=True, repr=False)
class Explanation:
    """What a policy depends on in one period, and where its profit came from.

    Attributes:
        importance: by input, from the largest down: the mean sum of the changes in the weights
            when that input is permuted.
        profit_importance: by input, the yearly return that is lost then.
        directions: by input, in how many of the `trials` the weight `rises` or `falls` with it. A
            trial is one permutation of 42 decisions or so.
        curves: for the most important inputs, the mean `weight` at each `value`.
        profits: by asset, the price gain while `long` and while `short`, and the `costs`.
        groups: the same, summed by each column of `data.info` that names groups.
        exposures: the betas to the benchmarks, from one regression.
        correlations: each feature's rank correlation with the return over so many later bars.
    """

    period: str
    start: str
    end: str
    importance: pd.Series
    profit_importance: pd.Series
    directions: pd.DataFrame
    curves: dict[str, pd.DataFrame]
    profits: pd.DataFrame
    groups: dict[str, pd.DataFrame]
    exposures: pd.Series
    correlations: pd.DataFrame

    def __repr__(self) -> str:
        first = ", ".join(f"{k}={v:.3g}" for k, v in self.importance[:3].items())
        return f"Explanation({self.start} to {self.end}: {first or 'no inputs'})"

    def to_json(self) -> dict[str, Any]:
        """Return the content of `explain.json`."""

        def plain(table: pd.DataFrame | pd.Series, orient: Any = "index") -> Any:
            return json.loads(table.to_json(orient=orient, double_precision=15))

        return {
            "period": self.period,
            "start": self.start,
            "end": self.end,
            "importance": plain(self.importance),
            "profit_importance": plain(self.profit_importance),
            "directions": plain(self.directions),
            "curves": {name: curve.to_dict("list") for name, curve in self.curves.items()},
            "profit_by_asset": plain(self.profits),
            "profit_by_side": plain(self.profits.sum()),
            "profit_by_group": {name: plain(table) for name, table in self.groups.items()},
            "exposures": plain(self.exposures),
            "rank_correlations": plain(self.correlations),
        }


def explain_agent(agent: Agent, env: EnvBase, period: Period, result: Result) -> Explanation:
    """Explain `agent`, whose back-test on `period` of `env` is `result`."""
    market = trading_env(env).market
    features = [each for each in pipeline(env) if isinstance(each, MarketFeature)]
    if not isinstance(agent, StrategyAgent):
        effects = policy_effects(agent, env, period, _REPEATS, result.weights)
    elif isinstance(forecast := agent.strategy, Forecast):
        effects = forecast_effects(forecast, market.known_bars, period, _REPEATS)
        features = forecast.features
    else:  # a rule reads the bars themselves
        effects = {}
    ranked = dict(sorted(effects.items(), key=lambda item: -item[1].position))
    benchmarks, own = benchmark_returns(result.excess), result.excess[AGENT].to_numpy()
    start, end = map(clock.label, result.equity.index[[0, -1]])
    return Explanation(
        period.name,
        start,
        end,
        pd.Series({name: each.position for name, each in ranked.items()}, dtype=float),
        pd.Series({name: each.profit for name, each in ranked.items()}, dtype=float),
        pd.DataFrame(
            [[(e.slopes > 0).sum(), (e.slopes < 0).sum(), len(e.slopes)] for e in ranked.values()],
            list(ranked),
            ["rises", "falls", "trials"],
        ),
        {name: each.curve for name, each in list(ranked.items())[:_CURVES]},
        result.profits,
        profit_by_group(result.profits, market.bars.info),
        pd.Series(exposures(own, benchmarks.to_numpy()), benchmarks.columns),
        rank_correlations(features, market.bars, period),
    )
