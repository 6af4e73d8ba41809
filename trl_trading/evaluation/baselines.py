"""Running the baselines and the placebo portfolios, at the agent's costs."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from trl_trading.data import Bars, Period
from trl_trading.envs import AccountConfig, TradingEnv
from trl_trading.envs.blotter import Blotter, TrackRecord
from trl_trading.envs.simulator import open_accounts
from trl_trading.errors import UserError
from trl_trading.evaluation.result import MARKET
from trl_trading.ledger import History, Kind, Ledger, Reason, Targets, types
from trl_trading.ledger.numpy_lanes import WIDTH
from trl_trading.strategies import EqualWeight, Strategy
from trl_trading.strategies.agents import within_limits
from trl_trading.strategies.base import Allocation
from trl_trading.utils.process import isolated

LATE, INDEX = "late", "index"
RANDOM = [f"random_{number}" for number in range(19)]
_VALUES_PER_CALL = 2**22  # of the targets, which bounds the memory
_FORCED = [each.name.lower() for each in Reason if each >= Reason.STOP_LOSS]


class Totals(NamedTuple):
    """What `stats.summarize` needs of an account, by bar. `traded` is by step."""

    equity: np.ndarray
    gross: np.ndarray
    traded: np.ndarray
    costs: float

    @classmethod
    def of(cls, track: TrackRecord) -> "Totals":
        orders, steps = track.placed, len(track.equity) - 1
        traded = np.bincount(orders["step"], orders["value"], minlength=steps)
        return cls(track.equity, track.gross, traded, float(orders["cost"].sum()))


class _Accounts:
    """Runs other accounts than the agent's over `rows`, on its market and at its costs.

    The agent's no-trade band and its rules that end an account are part of its strategy, so they
    are left out, and so are its limit prices. An order that lapses in a gap, or that the volume cap
    cuts, is placed again.

    Args:
        in_fractions: also leave out lots and the minimum trade.
    """

    def __init__(
        self, env: TradingEnv, rows: slice, obeys_schedule: bool, in_fractions: bool = False
    ) -> None:
        own, market = env.ledger, env.market
        free = {"no_trade_band": 0.0, "largest_first": False, "has_limits": False}
        free |= {"max_drawdown": math.inf, "profit_target": math.inf}
        tables, asset_settings = own.market, own.asset_settings
        if in_fractions:
            tables, asset_settings = market.tables, {**asset_settings, "lot": 0.0}
            free["min_trade"] = 0.0
        elif not obeys_schedule:
            tables = tables._replace(schedule=market.tables.schedule)
        self._ledger = Ledger(tables, {**own.settings, **free}, asset_settings)
        self._listed, self._steps = market.listed[rows][:-1], rows.stop - rows.start - 1
        first = market.tensor([rows.start])
        self.start = open_accounts(market, env.account, first, self._steps, False).map(Tensor.cpu)
        self.has_schedule, self._env = bool(len(tables.schedule)), env

    def track(self, weights: np.ndarray, trades: np.ndarray) -> TrackRecord:
        """Trade one account to the `[step, asset]` weights wherever `trades` is true."""
        if self._env.is_extended:
            return self._stepped(weights[:, None], trades[:, None]).track()
        blotter = Blotter(self._env.market, self.start)
        blotter.add(self._run(weights[:, None], trades[:, None], record=True))
        return blotter.track()

    def totals(
        self, own: TrackRecord, weights: np.ndarray, trades: np.ndarray, **more: Any
    ) -> list[Totals]:
        """Like `track`, for `[step, account, asset]` weights. All start as `own` does."""
        if self._env.is_extended:
            blotter = self._stepped(weights, trades)
            return [Totals.of(blotter.track(account)) for account in range(weights.shape[1])]
        rows = [types.EQUITY, types.GROSS, types.TRADED, types.COSTS]
        totals = self._run(weights, trades, False, **more).arrays.totals[rows, 1:, :, 0]
        return [
            Totals(
                np.append(own.equity[0], equity),
                np.append(own.gross[0], gross),
                value.copy(),
                float(costs.sum()),
            )
            for equity, gross, value, costs in totals.transpose(2, 0, 1)
        ]

    def _run(self, weights: np.ndarray, trades: np.ndarray, record: bool, **more: Any) -> History:
        kinds = (trades & self._listed[:, None]).view(np.int8) * np.int8(Kind.WEIGHT)
        targets = Targets(torch.from_numpy(weights), torch.from_numpy(kinds), retry=True, **more)
        start = self.start.map(lambda each: each.expand(weights.shape[1], *each.shape[1:]))
        return self._ledger.run(start, targets, self._steps, 1, record)[1]

    def _stepped(self, weights: np.ndarray, trades: np.ndarray) -> Blotter:
        """Step the accounts through a subclass of the env, so that they pay its costs."""
        count, first = weights.shape[1], int(self.start.bar)
        env = self._env.replace(num_envs=count, record=True, decide_every=1, rules=()).eval()
        env.ledger, env.carries_over = self._ledger, True
        env.restart(self.start.map(lambda each: each.repeat_interleave(count, 0).to(env.device)))
        step, due = env.reset(), np.zeros(trades.shape[1:], bool)
        with torch.no_grad():
            for row in range(self._steps):
                due = (trades[row] | due) & self._listed[row]
                kinds = env.market.tensor(due * np.int8(Kind.WEIGHT))
                step = env.step_with(step, Targets(env.market.tensor(weights[row]), kinds))
                due &= ~env.bars.priced[first + row + (env.account.fill != "close")]
        assert env.blotter is not None
        return env.blotter


def run_baselines(
    env: TradingEnv,
    rows: slice,
    baselines: Mapping[str, Strategy],
    benchmarks: Collection[str] = (),
) -> dict[str, TrackRecord]:
    """Run each strategy over `rows`. One that learns is fitted on all the bars before those.

    Buy-and-hold and the other `benchmarks` trade fractions. In whole lots, a small account could
    hold little of them, and the rest of their return would count as the agent's alpha.
    """
    kinds = {exact: _Accounts(env, rows, False, in_fractions=exact) for exact in (False, True)}
    bars, tracks = env.market.known_bars, {}
    seen = bars.head(rows.stop) if 2 <= rows.stop < len(bars) else bars
    for name, strategy in baselines.items():
        with isolated(0) if strategy.learns else nullcontext():
            fitted = strategy.fitted(bars.head(rows.start))
        whole = fitted.allocation(seen, rows.start)
        latest, is_new = within_limits(
            Allocation(*(each[rows][:-1] for each in whole)), env.account
        )
        due = (is_new | (np.arange(len(latest)) == 0)[:, None]) & ~np.isnan(latest)
        accounts = kinds[name == MARKET or name in benchmarks]
        tracks[name] = accounts.track(np.nan_to_num(latest), due)
    return tracks


def run_placebos(env: TradingEnv, track: TrackRecord, positions: np.ndarray) -> dict[str, Totals]:
    """Run accounts that repeat the agent's trades: a bar later, or at random times in other assets.

    The random ones keep the agent's sizes and how long it holds them, and so its turnover and its
    exposure. They lose its timing and its choice of assets. Only decisions are moved: an exit that
    a rule or a stop forces is not delayed, and a random account buys back what a rule has closed.
    """
    accounts = _Accounts(env, track.rows, obeys_schedule=True)
    solvent = np.where(track.equity > 0, track.equity, np.inf)[:-1, None]
    # Each step's target, as the agent sized it, and whether it traded for it.
    weights = positions[1:] * env.market.tables.close[track.rows][:-1] / solvent
    held, payout = positions[:-1], env.ledger.market.payout[track.rows][1:]
    traded = positions[1:] != held
    if len(payout):
        traded = ~np.isclose(positions[1:], held * (1 - payout), 1e-12, 0)

    late, exits = np.roll(traded, 1, 0), _forced_exits(env, track, positions)
    late[0] = False
    found = accounts.totals(track, np.roll(weights, 1, 0)[:, None], late[:, None], exits=exits)
    traded[0] = True  # where the shifted series wraps round
    shuffles = list(_shuffles(env, track.rows))
    together = max(min(_VALUES_PER_CALL // weights.size, WIDTH), 1)
    for first in range(0, len(shuffles), together):
        moved, trades = (
            np.stack(
                [
                    np.roll(each, -shift, 0).take(assets, 1)
                    for shift, assets in shuffles[first : first + together]
                ],
                1,
            )
            for each in (weights, traded)
        )
        trades[0] = True
        found += accounts.totals(track, moved, trades, reopen=accounts.has_schedule)
    return dict(zip((LATE, *RANDOM), found, strict=True))


def _shuffles(env: TradingEnv, rows: slice) -> Iterator[tuple[int, np.ndarray]]:
    """Return a shift in time and an order of the assets for each random account."""
    rng, steps = np.random.default_rng(0), rows.stop - rows.start - 1
    shifts = rng.integers(steps // 10 + 1, max(steps - steps // 10, 2), len(RANDOM))
    # An asset can stand in only for one that has a price on the same bars.
    assets = np.tile(np.arange(len(env.bars.assets)), (len(RANDOM), 1))
    always = np.flatnonzero(env.bars.priced[rows].mean(0) > 0.95)
    assets[:, always] = rng.permuted(assets[:, always], axis=1)
    return zip(shifts.tolist(), assets, strict=True)


def _forced_exits(
    env: TradingEnv, track: TrackRecord, positions: np.ndarray
) -> torch.Tensor | None:
    """Return the `[step, 1, asset]` prices at which the agent was forced out, and NaN elsewhere."""
    orders = track.placed[track.placed["reason"].isin(_FORCED) & (track.placed["quantity"] != 0)]
    if orders.empty:
        return None
    step = orders["step"].to_numpy(int)
    column = pd.Index(env.bars.assets).get_indexer(pd.Index(orders["asset"]))
    prices = np.full(positions[1:].shape, np.nan)
    prices[step, column] = orders["price"] * env.market.multiplier[column]
    return torch.from_numpy(np.where(positions[1:] == 0, prices, np.nan)[:, None])


def aligned_index(index: Bars, bars: Bars, rows: slice) -> Bars:
    """Return the index on the clock of `bars`, at whose `rows` it must have prices."""
    if len(index.assets) > 1 or index.bar_size != bars.bar_size:
        raise UserError(
            f"data.index has {len(index.assets)} assets in bars of {index.bar_size}. It should "
            f"have one, in the data's bars of {bars.bar_size}."
        )
    prices = {n: index[n].reindex(bars.times).to_numpy() for n in ("open", "close") if n in index}
    if np.isnan(prices["close"][rows]).mean() > 0.1:
        raise UserError(
            f"data.index runs from {index.label(0)} to {index.label(-1)}, and lacks many of the "
            f"bars from {bars.label(rows.start)} to {bars.label(rows.stop - 1)}. Use a file that "
            "covers those bars."
        )
    return Bars(bars.times, index.assets, prices, bars.stamp)


def run_index(env: TradingEnv, track: TrackRecord, index: Bars) -> TrackRecord:
    """Buy and hold the index, at the account's flat fee and spread."""
    settings = vars(env.account)
    names = ("fee", "spread", "cash_rate")
    flat = {n: settings[n] for n in names if isinstance(settings[n], int | float)}
    flat |= {"fill": env.account.fill, "check_rates": False}
    account = AccountConfig(cash=float(track.equity[0]), **flat)
    bars = aligned_index(index, env.bars, track.rows)
    own = TradingEnv(bars, Period.whole(bars), account=account, device=env.device)
    held = EqualWeight()  # which buys a month later, if the first bar is missing
    return run_baselines(own, track.rows, {INDEX: held})[INDEX]
