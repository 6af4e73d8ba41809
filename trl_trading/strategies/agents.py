"""A strategy at work in an env: placing its orders, or teaching a policy."""

import hashlib
import json
from typing import Any

import numpy as np
import pandas as pd
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from trl_trading import keys
from trl_trading.data import Bars
from trl_trading.envs import AccountConfig, Risk, TradingEnv, Weights
from trl_trading.envs.episodes import CalendarSchedule
from trl_trading.envs.schemes import gives_targets
from trl_trading.envs.transformed import trading_env
from trl_trading.ledger import Targets
from trl_trading.policies.agent import Agent, AgentLike, Tensors, TrainingRecord
from trl_trading.policies.open_loop import can_run_ahead
from trl_trading.strategies.base import Allocation, Strategy
from trl_trading.strategies.baselines import MonthlyAllocation
from trl_trading.utils.process import isolated


def within_limits(allocation: Allocation, account: AccountConfig) -> Allocation:
    """Cut a strategy's weights to the account's leverage, and to what it may sell short."""
    latest, is_new = allocation
    latest = latest if account.short else latest.clip(min=0)
    excess = np.nansum(np.abs(latest), 1, keepdims=True) / account.leverage
    return Allocation(latest / np.where(excess > 1 + 1e-9, excess, 1), is_new)


class StrategyAgent(Agent):
    """Orders the weights that a strategy has given since the last decision.

    An account with no position at all takes the strategy's latest weights, however old they are.

    Attributes:
        training_bars: the bars that the strategy was fitted on, if it learns. A policy folder
            stores them, and the strategy is fitted again on loading, so no pickle is needed.
        first: the first row on which the strategy has a weight; None if there is none.
    """

    kind = "strategy"
    _env: TradingEnv

    def __init__(self, strategy: Strategy, training: Bars | None = None, seed: int = 0) -> None:
        super().__init__()
        self.record, self.strategy, self.training_bars = strategy.record, strategy, training
        if strategy.learns and training is not None:
            with isolated(seed):
                self.strategy = strategy.fitted(training)
        self._tables_for: tuple[object, ...] = ()

    def attach(self, env: EnvBase) -> None:
        self.__dict__["_env"] = base = trading_env(env)  # not a submodule
        # An account with holdings began earlier, so it gets the weights of one that did.
        market, start = base.market, 0 if base.account.holdings else base.period.start
        if self._tables_for == (market, start, base.decision_interval):
            return
        self._tables_for = market, start, base.decision_interval
        self.strategy.check(base.account)
        latest, is_new = self.strategy.allocation(market.known_bars, start)
        known = ~np.isnan(latest)
        self.first = int(known.any(1).argmax()) if known.any() else None
        self._latest, self._known = market.tensor(np.nan_to_num(latest)), market.tensor(known)
        self._given = market.tensor(_since_last_decision(is_new, base) & known)
        self._own_scheme = None
        if isinstance(scheme := base.scheme, Risk) or not isinstance(scheme, Weights):
            limits = (scheme.max_weight, scheme.max_gross) if isinstance(scheme, Risk) else ()
            self._own_scheme = Weights(*limits)
            self._own_scheme.prepare(market, base.account)

    def warnings(self, env: EnvBase) -> tuple[str, ...]:
        if trading_env(env).account.short or not (self._latest < 0).any():
            return ()
        return (
            f"The account is long-only, so it left out {self.strategy.name}'s short positions.",
        )

    def tensors(self, node: dict[str, Any]) -> dict[str, Tensors]:
        training = self.training_bars if self.strategy.learns else None
        what = json.dumps([node, training and training.fingerprint()], sort_keys=True)
        what += self.strategy.digest()
        identity = {"identity": _as_tensor(hashlib.sha256(what.encode()).digest())}
        if training is None:
            return {"weights": identity}
        return {
            "weights": identity | {"newest": self.newest_weights()},
            "training": _pack(training),
        }

    def newest_weights(self) -> Tensor:
        """Return its last weights on the training bars, by which another fit is noticed."""
        assert self.training_bars is not None
        return torch.tensor(self.strategy.allocation(self.training_bars).latest[-20:].copy())

    def take_over(self, row: int) -> None:
        """Replace another agent's positions: order the latest weights at the decision from `row`.

        An asset that has had no weight yet is closed.
        """
        if not (schedule := self._env.schedule).is_due(row):
            row = schedule.next_after(row)
        self._given[row : row + 1] = True

    def plan(self, env: EnvBase, bar: Tensor) -> Targets | None:
        scheme, given = self._own_scheme or self._env.scheme, self._given[bar]
        if not (can_run_ahead(env) and gives_targets(scheme) and given.equal(self._known[bar])):
            return None
        return scheme.targets(self._latest[bar], self._env.market.tradable[bar], bar).where(given)

    def forward(self, step: TensorDictBase) -> TensorDictBase:
        scheme, state = self._own_scheme or self._env.scheme, self._env.state_in(step)
        is_flat = (state.position == 0).all(-1, keepdim=True)
        given = self._given[state.bar] | (is_flat & self._known[state.bar])
        weights, state = self._latest[state.bar], state._replace(tradable=state.tradable & given)
        orders, reason = scheme.orders(weights, state), scheme.explain(weights * given, state)
        orders = orders._replace(quantity=orders.quantity * given, reason=reason)
        return orders.write(step.set(keys.ACTION, weights).set(keys.NO_ORDER, ~given))


def fitted_agent(strategy: Strategy, env: TradingEnv, rows: range, seed: int = 0) -> StrategyAgent:
    """Return the agent of a strategy. One that learns is fitted on these rows of the env's bars."""
    if not strategy.learns:
        return StrategyAgent(strategy)
    training = env.market.known_bars.head(rows.stop)
    training = training.with_times(training.times[rows.start :]) if rows.start else training
    agent = StrategyAgent(strategy, training, seed)
    agent.record = strategy.record | TrainingRecord.until(env.bars, rows.stop)
    return agent


def _as_tensor(content: bytes) -> Tensor:
    return torch.tensor([*content], dtype=torch.uint8)


def _pack(bars: Bars) -> Tensors:
    about = {name: getattr(bars, name) for name in ("assets", "stamp", "seed", "zone", "calendars")}
    about["info"] = bars.info.to_dict("list")
    tensors = {f"field/{name}": torch.tensor(bars.array(name)).contiguous() for name in bars.fields}
    tensors["about"] = _as_tensor(json.dumps(about, default=str).encode())
    return tensors | {"times": torch.tensor(bars.times.to_numpy().view("i8"))}


def unpack_bars(tensors: Tensors) -> Bars:
    """Return the training bars that `StrategyAgent.tensors` has stored."""
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    about = json.loads(arrays.pop("about").tobytes())
    times = pd.DatetimeIndex(arrays.pop("times").view("M8[us]"))
    fields = {name.removeprefix("field/"): values for name, values in arrays.items()}
    info = pd.DataFrame(about.pop("info"), about["assets"])
    return Bars(times, fields=fields, info=info, **about)


def _since_last_decision(is_new: np.ndarray, env: TradingEnv) -> np.ndarray:
    """Return `[time, asset]`: whether a weight was given since the decision before this bar's."""
    rows = np.arange(len(is_new))
    previous = rows - env.decide_every
    if isinstance(env.schedule, CalendarSchedule):
        previous = np.append(-1, np.maximum.accumulate(np.where(env.schedule.due, rows, -1))[:-1])
    newest = np.maximum.accumulate(np.where(is_new, rows[:, None], -len(rows)))
    return newest > previous[:, None]


def as_teacher(strategy: Strategy, env: TradingEnv, is_fitted: bool = False) -> AgentLike:
    """The strategy in `env`'s own actions. It sees the bars up to the end of `env`'s period."""
    seen = env.market.known_bars.head(env.period.stop)
    fitted = strategy if is_fitted else strategy.fitted(seen)
    latest, is_new = within_limits(fitted.allocation(seen), env.account)
    if isinstance(fitted, MonthlyAllocation):  # episodes start anywhere, so it holds what lists
        changes = np.diff(seen.investable, axis=0).any(1)
        rows = np.flatnonzero(np.append(True, changes) | is_new[:, 0])
        latest = within_limits(Allocation(fitted.from_rows(seen, rows), is_new), env.account).latest
    padded = pd.DataFrame(latest).reindex(range(len(env.bars))).ffill().fillna(0.0)
    due = _since_last_decision(np.pad(is_new, [(0, len(env.bars) - len(seen)), (0, 0)]), env)
    table, given, spec = env.market.tensor(padded), env.market.tensor(due), env.action_spec

    def act(step: TensorDictBase) -> TensorDictBase:
        state = env.state_in(step)
        weights = table[state.bar] * state.tradable
        # Told from the account alone, so that a student who sees the account can tell it too.
        astray = (weights - state.weights).sum(-1, keepdim=True).abs() > 0.1
        quantity = state.orders_for(weights) * torch.logical_or(given[state.bar], astray)
        return step.set(keys.ACTION, env.scheme.imitate(quantity, state, spec))

    return act
