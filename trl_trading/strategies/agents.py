"""A strategy at work in an env: placing its orders, or teaching a policy."""

import numpy as np
import pandas as pd
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from trl_trading import keys
from trl_trading.envs import AccountConfig, Risk, TradingEnv, Weights
from trl_trading.envs.schedule import CalendarSchedule
from trl_trading.envs.schemes import gives_targets
from trl_trading.ledger import Targets
from trl_trading.policies.policy import Agent, TrainingRecord
from trl_trading.strategies.base import Allocation, Strategy
from trl_trading.strategies.baselines import MonthlyAllocation


def within_limits(allocation: Allocation, account: AccountConfig) -> Allocation:
    """Cut a strategy's weights to the account's leverage, and to what it may sell short."""
    latest, is_new = allocation
    latest = latest if account.short else latest.clip(min=0)
    excess = np.nansum(np.abs(latest), 1, keepdims=True) / account.leverage
    return Allocation(latest / np.where(excess > 1 + 1e-9, excess, 1), is_new)


class StrategyAgent(nn.Module):
    """Orders the weights that a fitted strategy has given since the last decision.

    An account with no position at all takes the strategy's latest weights, however old they are.

    Attributes:
        first: the first row on which the strategy has a weight; None if there is none.
    """

    _env: TradingEnv

    def __init__(self, strategy: Strategy, env: TradingEnv, record: TrainingRecord) -> None:
        super().__init__()
        self.record, self.strategy, market = record, strategy, env.market
        self.__dict__["_env"] = env  # not a submodule
        # An account with holdings began earlier, so it gets the weights of one that did.
        start = 0 if env.account.holdings else env.period.start
        latest, is_new = strategy.allocation(market.known_bars, start)
        known = ~np.isnan(latest)
        self.first = int(known.any(1).argmax()) if known.any() else None
        self.sells_short = bool((latest < 0).any())
        self._latest, self._known = market.tensor(np.nan_to_num(latest)), market.tensor(known)
        self._given = market.tensor(_since_last_decision(is_new, env) & known)
        self._own_scheme = None
        if isinstance(scheme := env.scheme, Risk) or not isinstance(scheme, Weights):
            limits = (scheme.max_weight, scheme.max_gross) if isinstance(scheme, Risk) else ()
            self._own_scheme = Weights(*limits)
            self._own_scheme.prepare(market, env.account)

    def on(self, env: TradingEnv) -> "StrategyAgent":
        """Use the scheme of `env`, which has the same market. A user's scheme may keep state."""
        self.__dict__["_env"] = env
        return self

    def take_over(self, row: int) -> None:
        """Replace another agent's positions: order the latest weights at the decision from `row`.

        An asset that has had no weight yet is closed.
        """
        if not (schedule := self._env.schedule).is_due(row):
            row = schedule.next_after(row)
        self._given[row : row + 1] = True

    def targets(self, bar: Tensor) -> Targets | None:
        """Return the targets at these rows, or None if they depend on the account."""
        scheme, given = self._own_scheme or self._env.scheme, self._given[bar]
        if not (gives_targets(scheme) and given.equal(self._known[bar])):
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


def _since_last_decision(is_new: np.ndarray, env: TradingEnv) -> np.ndarray:
    """Return `[time, asset]`: whether a weight was given since the decision before this bar's."""
    rows = np.arange(len(is_new))
    previous = rows - env.decide_every
    if isinstance(env.schedule, CalendarSchedule):
        previous = np.append(-1, np.maximum.accumulate(np.where(env.schedule.due, rows, -1))[:-1])
    newest = np.maximum.accumulate(np.where(is_new, rows[:, None], -len(rows)))
    return newest > previous[:, None]


def as_teacher(strategy: Strategy, env: TradingEnv, is_fitted: bool = False) -> Agent:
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
