"""What qualifies a result: bars that its policy has seen, and profits that may not be skill."""

import numpy as np
import pandas as pd
from scipy.special import ndtri
from torchrl.envs import EnvBase

from trl_trading.data import Bars
from trl_trading.data.quality import find_suspects
from trl_trading.envs import TradingEnv
from trl_trading.envs.account import per_asset
from trl_trading.envs.blotter import TrackRecord
from trl_trading.envs.transformed import pipeline, trading_env
from trl_trading.policies.policy import DeterministicAgent, TrainingRecord
from trl_trading.stats.metrics import EPSILON, MIN_RETURNS
from trl_trading.stats.verdict import Caveats
from trl_trading.strategies.agents import StrategyAgent
from trl_trading.transforms import Normalize

_CASH_LIKE = 0.03  # an asset with a yearly volatility below this is cash-like
_MATERIAL = 0.25  # the share of alpha from which a cause is worth a warning
_BOUNCE_BARS = 1000  # a shorter period borrows earlier bars for its autocovariance
_FALSE_ALARMS = 1e-4
_NOTICEABLE = 0.005  # the share of equity that a suspect bar must move to be worth a warning
_NAMED = 3


def record_caveats(record: TrainingRecord, bars: Bars, first: int) -> Caveats:
    """Return the caveats that a policy's training record puts on a result from row `first` on."""
    end, withheld = record.end_on(bars), None
    if end is not None and bars.times[first] < pd.Timestamp(end):
        withheld = (
            f"the policy was trained and selected on bars before {end}, so this is not out of "
            "sample. Test it from that time on."
        )
    return Caveats(record.warnings, end, withheld)


def agent_caveats(agent: DeterministicAgent, given: EnvBase, judged: TradingEnv) -> Caveats:
    """Return the in-sample caveats of an agent that traded `judged`, derived from `given`."""
    base, period, first = trading_env(given), judged.period, int(judged.plan.starts[0])
    if (record := agent.record) is not None and record.end is not None:
        return record_caveats(record, judged.bars, first)
    in_sample = period.name in ("train", "valid")
    is_split = in_sample and period.fit.stop < len(judged.bars)
    trained_here = base.has_traded and base.period.name == "train" and first < base.period.stop - 1
    if trained_here or (is_split and agent.has_weights):
        reason = "these are the agent's training or validation bars, so this is not out of sample."
        return Caveats(withheld=f"{reason} Use the test period.")
    if is_split or (in_sample and agent.has_weights):
        doubt = "If the agent was fitted or selected on these bars, this is not out of sample."
        return Caveats((f"This is not a test period. {doubt}",))
    if first < period.fit.stop - 1 and any(isinstance(t, Normalize) for t in pipeline(given)):
        doubt = "so the agent's observations leak future prices. Use a period from `split`."
        return Caveats((f"Normalize was fitted on the bars that are tested, {doubt}",))
    return Caveats()


def strategy_caveats(agent: StrategyAgent, env: TradingEnv) -> Caveats:
    if agent.sells_short and not env.account.short:
        name = agent.strategy.name
        return Caveats((f"{name} wants short positions, which are left out. Set env.short=true.",))
    return Caveats()


def market_caveats(
    env: TradingEnv, track: TrackRecord, weights: pd.DataFrame, alpha: float
) -> Caveats:
    """Return warnings on the data, the account, and alpha from interest or bid-ask bounce.

    `weights` are what the account held, and `alpha` is per bar.
    """
    found = [*env.bars.warnings, *env.account.warnings()]
    if len(weights) > MIN_RETURNS:
        if not env.account.futures:  # whose prices hold no interest
            found += _interest(env, track.rows, weights.to_numpy(), alpha)
        found += _bounce(env, track, weights.to_numpy(), alpha)
    return Caveats(tuple(found))


def data_caveats(env: TradingEnv, track: TrackRecord, positions: np.ndarray) -> Caveats:
    """List the period's suspect bars, and warn of what the account gained or lost on them."""
    bars, first, last = env.bars, track.rows.start, track.rows.stop - 1
    close = env.market.close[track.rows].numpy(force=True)
    rows, gains = set[int](), []
    for each in find_suspects(bars):
        steps = np.arange(max(each.row, first + 1), min(each.last, last) + 1) - first - 1
        if not len(steps):
            continue
        rows |= {*(steps + first + 1)}
        orders = track.orders[track.orders["asset"] == bars.assets[each.asset]]
        orders, price = orders[orders["step"].isin(steps)], close[:, each.asset]
        paid = orders["price"] * env.market.multiplier[each.asset]
        traded = orders["quantity"] * (price[orders["step"].to_numpy(int) + 1] - paid)
        made = np.bincount(orders["step"].to_numpy(int) - steps[0], traded, len(steps))
        if each.kind != "print":
            made = made + positions[steps, each.asset] * (price[steps + 1] - price[steps])
        if (np.abs(made) > _NOTICEABLE * np.abs(track.equity[steps])).any():
            gains.append((float(made.sum()), each.describe(bars)))
    gains.sort(key=lambda gain: -abs(gain[0]))
    profit = float(track.equity[-1] - track.equity[0])
    found = [f"a suspect bar, {name}, which {_made(gain, profit)}" for gain, name in gains[:_NAMED]]
    if rest := gains[_NAMED:]:
        found.append(f"{len(rest):,} more, which {_made(sum(gain for gain, _ in rest), profit)}")
    remedy = "Check the data, or set data.drop_suspects=true."
    warnings = tuple(f"The account held or traded through {each}. {remedy}" for each in found)
    return Caveats(warnings, suspect_bars=tuple(map(bars.label, sorted(rows))))


def _made(gain: float, profit: float) -> str:
    said = f"{'lost' if gain < 0 else 'made'} {abs(gain):,.0f}"
    if gain * profit <= 0:
        return f"{said}, against {profit:+z,.0f} in all"
    return f"{said}, or {gain / profit:.0%} of the {'profit' if profit > 0 else 'loss'}"


def _interest(env: TradingEnv, rows: slice, weights: np.ndarray, alpha: float) -> list[str]:
    """Warn if much of alpha came from assets that hardly move and steadily beat the cash rate."""
    market, per_year = env.market, env.bars.bars_per_year_in(rows)
    steps = market.tensor(np.arange(rows.start, rows.stop))
    interest = market.cash_return(steps[:-1], steps[1:]).numpy(force=True)
    excess = _returns(env, rows) - interest[:, None]
    mean, deviation = excess.mean(0), excess.std(0)
    steady = (deviation * per_year**0.5 < _CASH_LIKE) & (mean * len(excess) ** 0.5 > 3 * deviation)
    earned = weights[:-1].mean(0) * mean * steady
    if alpha <= EPSILON or earned.sum() < _MATERIAL * alpha:
        return []
    most = int(earned.argmax())
    return [
        f"Much of the edge is probably interest: {env.bars.assets[most]} hardly moves, and "
        f"earns {mean[most] * per_year:.1%} a year above env.cash_rate={env.account.cash_rate}. "
        "Set env.cash_rate to what cash really earns."
    ]


def _bounce(env: TradingEnv, track: TrackRecord, weights: np.ndarray, alpha: float) -> list[str]:
    """Warn if Roll's (1984) estimate of the bid-ask spread exceeds the cost of a round trip.

    The warning needs overwhelming evidence, or fair evidence and an agent that makes much of
    its alpha from the reversals.
    """
    stop = track.rows.stop
    returns = _returns(env, slice(max(min(track.rows.start, stop - _BOUNCE_BARS), 0), stop))
    own, charged = returns[1 - len(weights) :], _round_trip_costs(env, track)
    products = [(r - r.mean(0))[1:] * (r - r.mean(0))[:-1] for r in (own, returns)]
    covariance = products[0].mean(0)
    spread = 2 * np.sqrt((-covariance).clip(min=0))
    suspect = spread > charged + EPSILON
    # Test the autocovariance that is left after allowing for the spread already charged.
    scores = [_z(each + charged**2 / 4) for each in products]
    bound = ndtri(_FALSE_ALARMS / scores[0].size)
    is_clear = (np.minimum(*scores) < bound) & np.append(suspect, suspect.mean() > 0.5)
    slope = covariance / np.maximum(own.var(0), EPSILON**2)
    reversals = slope * ((own - own.mean(0)) * weights[1:]).mean(0) * suspect
    lives_on_it = alpha > EPSILON and reversals.sum() > _MATERIAL * alpha and scores[0].min() < -2
    if not (is_clear.any() or lives_on_it):
        return []
    worst = int(np.where(suspect, scores[0][:-1], np.inf).argmin())
    return [
        f"Returns reverse from bar to bar, as they would if prices bounced across a bid-ask spread "
        f"of {spread[worst]:.2%} in {env.bars.assets[worst]}, where a round trip is charged "
        f"{charged[worst]:.2%}. A bounce cannot be traded. Use mid prices, or set "
        f"env.spread={spread[worst]:.2g}."
    ]


def _z(products: np.ndarray) -> np.ndarray:
    """Return `[asset + 1]` z-scores of the mean: one per asset, then one for all pooled."""
    scale = np.maximum(products.std(0), EPSILON**2)
    scaled = products / scale * (scale > EPSILON**2)
    scaled = np.column_stack([scaled, scaled.sum(1)])
    return scaled.mean(0) / np.maximum(scaled.std(0), EPSILON) * len(scaled) ** 0.5


def _round_trip_costs(env: TradingEnv, track: TrackRecord) -> np.ndarray:
    """Return `[asset]` round-trip cost rates: fees plus spread, or what was paid if more."""
    account, assets = env.account, env.bars.assets
    fees = (account.fee, account.fee if account.sell_fee is None else account.sell_fee)
    stated = np.sum([per_asset("fee", each, env.bars, 0.0) for each in fees], 0)
    if (spread := env.market.spread) is not None:
        stated = stated + spread[track.rows].mean(0).numpy(force=True)
    paid = track.orders.groupby("asset")[["cost", "value"]].sum().reindex(list(assets))
    return np.fmax(stated, 2 * paid["cost"] / paid["value"].where(paid["value"] > 0)).to_numpy()


def _returns(env: TradingEnv, rows: slice) -> np.ndarray:
    """Return `[step, asset]` simple returns; 0 before an asset lists."""
    close = env.market.close[rows].numpy(force=True)
    return (close[1:] / close[:-1] - 1) * env.market.listed[rows][:-1]
