"""What stops an order: data that is unfit to decide on, and a broker account's limits."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from trl_trading import keys
from trl_trading.data import Bars, clock
from trl_trading.data.bars import ADJUSTMENT, FX, PRICES
from trl_trading.data.calendar import sessions
from trl_trading.data.quality import find_suspects, overdue_from, unconfirmed_moves
from trl_trading.envs.transformed import pipeline, trading_env
from trl_trading.errors import UserError
from trl_trading.live.session import TradingSession
from trl_trading.live.store import UNFINISHED, UNSENT, OrderRecord
from trl_trading.policies.agent import Agent
from trl_trading.strategies import Strategy
from trl_trading.strategies.agents import StrategyAgent
from trl_trading.transforms import Columns, MarketFeature, Normalize, ScaledReturns
from trl_trading.utils.options import Fraction, Positive, Share
from trl_trading.utils.parts import is_builtin

_KEYS = {FX: "data.fx", ADJUSTMENT: "data.fields.unadjusted"}
_CONTEXT = 60  # the bars before a new one that show how an asset usually moves
_LONGEST_PAST = 5000  # made-up bars
_TOLERANCE = 0.01  # of a weight, or of a feature's deviation


@dataclass(frozen=True)
class Allowed:
    """The doubts about the data that the user has answered, with allow_stale=true and so on."""

    stale: bool = False
    partial: bool = False
    suspect: bool = False


def check_history(env: EnvBase, agent: Agent, row: int, trained_from: pd.Timestamp) -> None:
    """Refuse to decide on `row` with less history than a back-test would have had."""
    base, bars = trading_env(env), trading_env(env).bars
    remedy = "Use data that starts earlier."
    if isinstance(agent, StrategyAgent) and (agent.first is None or agent.first > row):
        said = f"{agent.strategy.name} gives no weight up to {bars.label(row)}"
        raise UserError(f"Too short a history: {said}. {remedy}")
    needs, unknown = {"The pipeline": int(base.plan.starts[0]) + 1}, {}
    if bars.times[0] > trained_from:
        features = [each for each in pipeline(env) if isinstance(each, MarketFeature)]
        if empty := [feature.name for feature in features if not feature.known[row]]:
            raise UserError(
                f"The feature {empty[0]!r} has no value at {bars.label(row)}: too short a "
                "history, or an empty column. Use data that starts earlier and has it."
            )
        needs |= {f"The feature {f.name!r}": f.lookback + (f.window or 1) - 1 for f in features}
        parts = (part for part in (base.scheme, *pipeline(env)) if part not in features)
        needs |= {type(part).__name__: getattr(part, "lookback", 1) for part in parts}
        unknown = {
            f"the feature {f.name!r}": _scaled(f, bars) for f in features if not is_builtin(f)
        }
        if isinstance(agent, StrategyAgent):
            unknown[agent.strategy.name] = _weights(agent.strategy, len(bars) - row)
    who, most = max(needs.items(), key=lambda item: item[1])
    if most > row + 1:
        raise UserError(
            f"Too short a history: there are {row + 1} bars up to {bars.label(row)}. {who} needs "
            f"{most}. {remedy}"
        )
    # How far back a rule looks is not declared. It looks too far if a made-up past changes it.
    known = base.market.known_bars
    pasts = [_with_past(known, trained_from, drift) for drift in (0.002, -0.002) if unknown]
    for who, newest in unknown.items():
        own = newest(known)
        if not all(np.allclose(own, newest(past), 0, _TOLERANCE, True) for past in pasts):
            raise UserError(
                f"Too short a history: {who} depends on bars before {bars.label(0)}. Use data "
                f"that starts earlier, as the run's did, at {clock.label(trained_from)}."
            )


def _weights(strategy: Strategy, from_end: int) -> Callable[[Bars], np.ndarray]:
    return lambda bars: strategy.allocation(bars, len(bars) - from_end).latest[-1]


def _scaled(feature: MarketFeature, bars: Bars) -> Callable[[Bars], np.ndarray]:
    deviation = np.nan_to_num(feature.table(bars)).std() or 1.0
    return lambda bars: feature.table(bars)[-1] / deviation


def _with_past(bars: Bars, start: pd.Timestamp, drift: float) -> Bars:
    """Repeat the bars back to `start`, with this drift on each bar and its opposite in turn."""
    week, count = 7 * clock.DAY, len(bars)
    span = week * math.ceil((bars.times[-1] + bars.bar_size - bars.times[0]) / week)
    copies = min(math.ceil((bars.times[0] - start) / span), math.ceil(_LONGEST_PAST / count))
    back = np.repeat(np.arange(copies, -1, -1), count)
    times = pd.DatetimeIndex(np.tile(bars.times, copies + 1) - back * span.to_timedelta64())
    close, assets = bars["close"], np.arange(len(bars.assets))
    growth = np.log(close.ffill().iloc[-1] / close.bfill().iloc[0]).to_numpy()
    drifts = drift * (-1.0) ** assets * (1 + assets / len(assets))
    before = (copies * count - np.arange(len(times))).clip(min=0)
    scale = np.exp(-np.outer(back, growth) - np.outer(before, drifts))
    fields = {name: np.tile(bars.array(name), (copies + 1, 1)) for name in bars.fields}
    fields |= {name: fields[name] * scale for name in PRICES if name in fields}
    is_kept = (times >= start) | (back == 0)
    return bars.with_times(times[is_kept]).with_fields({k: v[is_kept] for k, v in fields.items()})


def suspect_bars(bars: Bars, first: int, answered: Sequence[str]) -> list[str]:
    """Describe the suspect bars from row `first` on, except those of the `answered` assets."""
    start = max(first - _CONTEXT, 0)
    recent = bars.with_times(bars.times[start:])
    found = [each for each in find_suspects(recent) if each.last >= first - start]
    found += unconfirmed_moves(recent) if first < len(bars) else []
    named = {each.asset: each.describe(recent) for each in found[::-1]}
    return [text for asset, text in named.items() if bars.assets[asset] not in answered][::-1]


def missing_assets(session: TradingSession) -> list[str]:
    """List the assets that lack the newest bar, although they hardly ever lack one."""
    base, bars = session.base, session.base.bars
    is_held, found = session.base.state.position[0].numpy(force=True) != 0, []
    for index in np.flatnonzero(~bars.priced[-1] & base.market.known_bars.members[-1]):
        asset, priced = bars.assets[index], np.flatnonzero(bars.priced[-250:, index])
        gap = min(len(bars), 250) - 1 - priced[-1] if len(priced) else 1
        is_usual = (np.diff(priced) > gap).sum() >= 3
        if (name := bars.calendars.get(asset)) and clock.are_dates(bars.times):
            is_usual = bars.times[-1] not in sessions(name, bars).index
        # One that is not held may have left the market, or not have listed yet.
        if not is_usual and (is_held[index] or (len(priced) and gap <= 5)):
            found.append(asset)
    return found


def late_fields(session: TradingSession) -> Iterator[str]:
    """Describe each side file, and each column in use, that lacks the newest values."""
    bars, agent = session.base.bars, session.agent
    transforms = pipeline(session.env)
    shown = {name for part in transforms if isinstance(part, Columns) for name in part.names}
    shown |= {part.carry for part in transforms if isinstance(part, ScaledReturns) and part.carry}
    readers = [
        _scaled(f, bars) for f in transforms if isinstance(f, MarketFeature) and not is_builtin(f)
    ]
    readers += [_weights(agent.strategy, 1)] if isinstance(agent, StrategyAgent) else []
    for name in (name for name in bars.fields if name not in PRICES):
        is_complete = not np.isnan(bars.array(name)[-1, bars.priced[-1]]).any()
        late = bars.overdue.get(name) or (None if is_complete else overdue_from(bars[name], bars))
        if late is None or late > bars.times[-1]:
            continue
        other = bars.with_fields({name: np.nan_to_num(bars.array(name)) + _noise(bars)})
        is_read = any(not np.array_equal(f(bars), f(other), equal_nan=True) for f in readers)
        if name in bars.overdue or name in shown or is_read:
            yield f"{_KEYS.get(name, name)} has no new value from {clock.label(late)} on"


def _noise(bars: Bars) -> np.ndarray:
    return np.random.default_rng(0).normal(size=bars.priced.shape)


def out_of_range(env: EnvBase, step: TensorDictBase) -> list[str]:
    """Describe the features whose newest value `Normalize` had to clip."""
    assets, transforms, found = np.array(trading_env(env).bars.assets), pipeline(env), []
    clip = next((each.clip for each in transforms if isinstance(each, Normalize)), np.inf)
    for each in (t for t in transforms if isinstance(t, MarketFeature) and t.standardized):
        values = each.gather(step[keys.BAR])[0].numpy(force=True)
        far = (np.abs(values[:, -1] if each.window else values) >= np.float32(clip)).any(-1)
        if far.any():
            found.append(f"{each.name} of {', '.join(assets[far][:5])}" if far.ndim else each.name)
    warning = (
        f"The data is far outside what the policy was trained on: {'; '.join(found)} "
        f"(over {clip:g} deviations from the mean). Check the newest bar."
    )
    return [warning] if found else []


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Each method returns a sentence for each breach. `docs/live.md` defines the limits."""

    max_order: Positive | None
    max_turnover: Positive | None
    max_loss: Share | None
    max_price_gap: Positive | None
    cash_buffer: Fraction | None
    allow_margin: bool

    def price_gaps(self, closes: Mapping[str, float], quotes: Mapping[str, float]) -> list[str]:
        gaps = {asset: abs(price / closes[asset] - 1) for asset, price in quotes.items()}
        worst = max(gaps, key=gaps.__getitem__, default=None)
        if self.max_price_gap is None or worst is None or gaps[worst] <= self.max_price_gap:
            return []
        return [
            f"The broker's price of {worst}, {quotes[worst]:,.6g}, is {gaps[worst]:.1%} from the "
            f"data's last close, {closes[worst]:,.6g}. Check the data and the symbol, or raise "
            f"max_price_gap={self.max_price_gap:g}."
        ]

    def daily_loss(self, change: float, orders: Sequence[OrderRecord]) -> list[str]:
        """Check the day's return. Orders that only reduce positions may go after any loss."""
        adds = any(each.leg == "open" for each in orders)
        if self.max_loss is None or -change <= self.max_loss or not adds:
            return []
        return [
            f"The account has lost {-change:.1%} today. Wait for another day, or raise "
            f"max_loss={self.max_loss:g}."
        ]

    def order_sizes(
        self, today: Sequence[OrderRecord], multipliers: Mapping[str, float], equity: float
    ) -> list[str]:
        """Check the orders of one day, of which some are still to be sent."""

        def value(order: OrderRecord) -> float:
            quantity = order.quantity if order.status in UNFINISHED else order.filled
            return abs(quantity) * order.price * multipliers.get(order.asset, 1.0)

        found, unsent = [], [each for each in today if each.status in UNSENT]
        largest = max(unsent, key=value, default=None)
        if largest and self.max_order is not None and value(largest) > self.max_order:
            found.append(
                f"The order for {largest.asset} is worth {value(largest):,.2f}. Check it, or raise "
                f"max_order={self.max_order:g}."
            )
        traded = sum(map(value, today))
        if unsent and self.max_turnover is not None and traded > self.max_turnover * equity:
            found.append(
                f"Today's orders are worth {traded:,.2f}, for an equity of {equity:,.2f}. Check "
                f"them, or raise max_turnover={self.max_turnover:g}."
            )
        return found
