"""Running the baselines and the placebo portfolios, at the agent's costs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from trl_trading.data import Bars, Period
from trl_trading.envs import AccountConfig, Orders, TradingEnv, Weights
from trl_trading.envs.blotter import TrackRecord
from trl_trading.envs.episodes import OpenEndedEpisode
from trl_trading.envs.rules import Rule
from trl_trading.errors import UserError
from trl_trading.ledger import Reason
from trl_trading.strategies.baselines import BASELINES, Baseline

LATE, INDEX = "late", "index"
RANDOM = [f"random_{number}" for number in range(19)]
_FORCED = [each.name.lower() for each in Reason if each >= Reason.STOP_LOSS]


class PlaceboPortfolios:
    """Accounts that repeat the agent's trades: a bar later, or at random times in other assets.

    The random ones keep the agent's sizes and how long it holds them, and so its turnover and
    its exposure. They lose its timing and its choice of assets. Only decisions are moved: an exit
    that a rule or a stop forces is not delayed.
    """

    names = (LATE, *RANDOM)

    def __init__(self, env: TradingEnv, track: TrackRecord, positions: np.ndarray) -> None:
        close = env.market.close[track.rows].numpy(force=True)
        solvent = np.where(track.equity > 0, track.equity, np.inf)[:-1, None]
        steps, assets = len(solvent), positions.shape[1]
        # Each step's target, as the agent sized it, and whether it traded for it.
        self._targets = positions[1:] * close[:-1] / solvent
        self._traded = positions[1:] != positions[:-1]
        self.exits = _forced_exits(env, track, positions)
        rng = np.random.default_rng(0)
        self._shifts = rng.integers(steps // 10 + 1, max(steps - steps // 10, 2), len(RANDOM))
        # An asset can stand in only for one that has a price on the same bars.
        self._assets = np.tile(np.arange(assets), (len(RANDOM), 1))
        always = np.flatnonzero(env.bars.priced[track.rows].mean(0) > 0.95)
        self._assets[:, always] = rng.permuted(self._assets[:, always], axis=1)

    def at(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """`[account, asset]` target weights, and which of them to trade to."""
        rows = ((step + self._shifts) % len(self._targets))[:, None]
        targets = np.vstack([self._targets[step - 1], self._targets[rows, self._assets]])
        trades = np.vstack([self._traded[step - 1], self._traded[rows, self._assets] | (rows == 0)])
        if step == 0:
            trades[0], trades[1:] = False, True
        return targets, trades


def _forced_exits(
    env: TradingEnv, track: TrackRecord, positions: np.ndarray
) -> dict[int, np.ndarray]:
    """By step, the `[asset]` prices at which the agent was forced out; NaN for the others."""
    orders = track.orders[track.orders["reason"].isin(_FORCED) & (track.orders["quantity"] != 0)]
    columns = pd.Index(env.bars.assets).get_indexer(pd.Index(orders["asset"]))
    exits: dict[int, np.ndarray] = {}
    for step, column, price in zip(
        orders["step"].astype(int), columns, orders["price"], strict=True
    ):
        if positions[step + 1, column] == 0:
            prices = exits.setdefault(step, np.full(positions.shape[1], np.nan))
            prices[column] = price * env.market.multiplier[column]
    return exits


def run_baselines(
    env: TradingEnv, rows: slice, placebos: PlaceboPortfolios | None
) -> dict[str, TrackRecord]:
    """The baselines and the copies. Only the copies obey the agent's scheduled rules."""
    rules = [rule for rule in env.rules if type(rule).schedule is not Rule.schedule]
    if placebos is None or not rules:
        return run_accounts(env, rows, placebos)
    return run_accounts(env, rows, None) | run_accounts(env, rows, placebos, {}, rules)


def run_accounts(
    agent_env: TradingEnv,
    rows: slice,
    placebos: PlaceboPortfolios | None,
    baselines: Mapping[str, Baseline] = BASELINES,
    rules: Sequence[Rule] = (),
) -> dict[str, TrackRecord]:
    """One batch, with an account for each baseline and each copy.

    The agent's no-trade band is part of its strategy, so it is left out. An order that lapses in
    a gap, or that the volume cap cuts, is placed again until it is done.
    """
    names, account = [*baselines, *(placebos.names if placebos else ())], agent_env.account
    lot = account.lot_size or (1.0 if agent_env.scheme.whole_shares else None)
    env = agent_env.replace(
        period=replace(agent_env.period, start=rows.start, stop=rows.stop),
        scheme=Weights(),
        account=replace(account, lot_size=lot, no_trade_band=0.0),
        rules=rules,
        episodes=OpenEndedEpisode(),
        num_envs=len(names),
        decide_every=1,
        record=True,
    )
    env.reset()
    blotter, market = env.blotter, env.market
    assert blotter is not None
    due = [each.schedule(env.bars) for each in baselines.values()]
    late = len(baselines)  # the first of the copies
    wanted = torch.zeros_like(env.state.position)  # values to hold
    pending = wanted.bool()  # and which of them are still to be reached
    for row in range(rows.start, rows.stop - 1):
        state, weights, acts = env.state, np.zeros(wanted.shape), np.zeros(wanted.shape, dtype=bool)
        for index, baseline in enumerate(baselines.values()):
            if due[index][row] or row == rows.start:
                weights[index], acts[index] = baseline.weights(env, row), True
        if placebos is not None:
            weights[late:], acts[late:] = placebos.at(row - rows.start)
        if rules:  # a random account buys back what a rule has closed
            pending[late + 1 :] |= ((state.position == 0) & (wanted != 0))[late + 1 :]
        if acts.any() or pending.any():
            chosen = market.tensor(acts & market.listed[row])
            wanted = torch.where(chosen, market.tensor(weights) * state.equity, wanted)
            pending = pending | chosen
            env.trade(Orders((wanted / state.price - state.position) * pending))
            reasons = blotter.last_reasons
            cut = (reasons == Reason.VOLUME) | (reasons == Reason.NO_PRICE)
            pending = pending & (cut | ~state.tradable)
        else:
            env.trade(None)
        if placebos is not None and (prices := placebos.exits.get(row - rows.start)) is not None:
            forced = torch.zeros_like(pending)
            forced[late] = market.tensor(~np.isnan(prices))
            env.exit_at(forced, torch.where(forced, market.tensor(prices), env.state.price))
            pending = pending & ~forced
    return {name: blotter.track(index) for index, name in enumerate(names)}


def aligned_index(index: Bars, bars: Bars, rows: slice) -> Bars:
    """The index on the clock of `bars`, at whose `rows` it must have prices."""
    if len(index.assets) > 1 or index.bar_size != bars.bar_size:
        raise UserError(
            f"data.index has {len(index.assets)} assets in bars of {index.bar_size}. It should "
            f"have one, in the data's bars of {bars.bar_size}."
        )
    prices = {n: index[n].reindex(bars.times).to_numpy() for n in ("open", "close") if n in index}
    if np.isnan(prices["close"][rows]).mean() > 0.1:
        raise UserError(
            f"data.index runs from {index.label(0)} to {index.label(-1)}, and lacks many of the "
            f"bars from {bars.label(rows.start)} to {bars.label(rows.stop - 1)}. Use a fuller one."
        )
    return Bars(bars.times, index.assets, prices, bars.stamp)


def run_index(env: TradingEnv, track: TrackRecord, index: Bars) -> TrackRecord:
    """The index, bought and held at the account's flat fee and spread."""
    terms = vars(env.account)
    flat = {
        n: terms[n] for n in ("fee", "spread", "cash_rate") if isinstance(terms[n], int | float)
    }
    account = AccountConfig(cash=float(track.equity[0]), fill=env.account.fill, **flat)
    bars = aligned_index(index, env.bars, track.rows)
    own = TradingEnv(bars, Period.whole(bars), account=account, device=env.device)
    held = replace(BASELINES["buy_and_hold"], monthly=True)  # in case its first bar is missing
    return run_accounts(own, track.rows, None, {INDEX: held})[INDEX]
