"""Working a parent order through a session's bars."""

from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
import torch
from pydantic import Field
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import EnvBase

from trl_trading import keys
from trl_trading.data import Bars, Period
from trl_trading.data.sessions import MIN_HISTORY, Sessions, clock_zone
from trl_trading.envs.account import AccountConfig, per_asset, unit_in
from trl_trading.errors import OptionError, UserError
from trl_trading.utils.limits import require_memory
from trl_trading.utils.options import (
    ClockTime,
    ColumnName,
    Count,
    Fraction,
    NonNegative,
    Share,
    Unit,
    checked,
)

BP = 1e4
_REACH = 3.0  # an action of 1 multiplies the odds of the curve's share by e to this power
_IMPACT_PER_VOLATILITY = 0.5  # the square-root law's usual constant
# The default risk aversion, times the order's volatility in bp.
URGENCY = {"vwap": 15.0, "arrival": 0.1}
_STATE = ("left", "pressure", "traded", "impact", "cost")


@checked
class ExecutionEnv(EnvBase):
    """A batch of parent orders, each for one asset, side and session.

    The action, from -1 to 1, sets what to trade in the next bar. At 0 that is the static volume
    curve's share of what is left. An entry "order", a fraction of the parent, takes its place.
    The reward, in bp, is minus the costs and minus `risk_aversion` times the square of the bar's
    move against the benchmark. Against the arrival price, that move itself counts too.

    Args:
        num_envs: the orders in a training batch. Validation and the test take all of theirs.
        size: the parent order, as a fraction of the mean daily volume.
        benchmark: the price that it is measured against: the market's VWAP over the order's bars,
            or the price at which the first of them opens.
        start: the time of day at which it begins; null is the open.
        deadline: the time of day by which it is done, or its number of bars; null is the close.
        risk_aversion: what a squared bp of slippage costs, in bp; null scales it to each order.
        fee: the commission, as a fraction of the value.
        spread: the full spread, as a fraction of the price. A fill pays half.
        impact: the cost of trading a bar's whole volume, as a fraction of the value; null is half
            of the asset's daily volatility.
        impact_exponent: the power of the share of the bar's volume with which that cost grows.
        lasting_impact: the fraction by which trading a day's volume moves the later prices.
        impact_decay: the share of that move which fades in each bar; at 0 it is permanent.
        max_volume_share: the most of a bar's volume that a fill may take, before the deadline.
        history: the earlier sessions that give the volume curve and the volatility.
        parents: orders in place of the period's, with the columns of `parents`.

    Attributes:
        parents: each order's `session`, `asset`, `side`, `quantity`, and `first` and `last` slot.
        max_steps: the length of an episode. An order that ends early waits for the others.
    """

    batch_locked, hidden_keys = True, _STATE

    def __init__(
        self,
        bars: Bars,
        period: Period,
        num_envs: Count = 256,
        size: Share = 0.01,
        benchmark: Literal["vwap", "arrival"] = "vwap",
        start: ClockTime | None = None,
        deadline: Annotated[int, Field(ge=2)] | ClockTime | None = None,
        risk_aversion: NonNegative | None = None,
        fee: Fraction | dict[str, Fraction] | ColumnName = 0.0,
        spread: Fraction | dict[str, Fraction] | ColumnName = 0.0002,
        impact: NonNegative | None = None,
        impact_exponent: Share = 0.5,
        lasting_impact: NonNegative = 0.0,
        impact_decay: Unit = 0.0,
        max_volume_share: Share | None = None,
        history: Count = 20,
        parents: pd.DataFrame | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        if impact_decay and not lasting_impact:
            raise OptionError("impact_decay", " needs env.lasting_impact. Set that, or drop it.")
        if bars.bar_size >= pd.Timedelta(days=1) and (start or not isinstance(deadline, int)):
            raise UserError(
                "These bars are a day or longer. Use intraday bars, or give env.deadline a number "
                "of bars."
            )
        require_memory(
            400 * bars.priced.size, "The execution env", "Use fewer assets, or a longer data.bar."
        )
        sessions = Sessions(bars, history, deadline if isinstance(deadline, int) else None)
        if is_given := parents is not None:
            parents = parents.reset_index(drop=True)
        else:
            parents = _parents(sessions, period, size, start, deadline)
        self.draws_at_random = period.name == "train" and not is_given
        count = num_envs if self.draws_at_random else len(parents)
        super().__init__(device=device, batch_size=torch.Size([count]))
        self.bars, self.period, self.sessions, self.parents = bars, period, sessions, parents
        self.benchmark, self.risk_aversion = benchmark, risk_aversion
        self.fee, self.spread, self.max_volume_share = fee, spread, max_volume_share
        self.impact, self.impact_exponent = impact, impact_exponent
        self.lasting_impact, self.impact_decay = lasting_impact, impact_decay
        self.max_steps = int((parents["last"] - parents["first"]).max()) + 1
        self.register_buffer("draws", torch.zeros(2, dtype=torch.int64))  # the seed, and a count
        self._table, self._features = self._tables()
        self._make_specs()

    def __repr__(self) -> str:
        return (
            f"ExecutionEnv({len(self.parents):,} orders of {self.max_steps} bars, {self.benchmark})"
        )

    @cached_property
    def _cells(self) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
        """Return the `[order, step]` index into the sessions' arrays, and where that is in time."""
        session, asset, first, last = (
            self.parents[[k]].to_numpy() for k in ("session", "asset", "first", "last")
        )
        slot = first + np.arange(self.max_steps)
        return (session, np.minimum(slot, last), asset), slot <= last

    def by_order(self, values: np.ndarray) -> np.ndarray:
        """Return `[order, step]` from `[session, slot, asset]`, with 0 after the deadline."""
        cells, is_open = self._cells
        return np.nan_to_num(values[cells]) * is_open

    @cached_property
    def prices(self) -> np.ndarray:
        """`[order, step]`: each bar's fill price, over the arrival price."""
        cells, sessions = self._cells[0], self.sessions
        begun = np.maximum.accumulate(self.by_order(sessions.volume) > 0, 1)
        arrival = np.take_along_axis(sessions.first[cells], begun.argmax(1)[:, None], 1)
        return np.where(begun, sessions.price[cells] / arrival, 1.0)

    @cached_property
    def volatility(self) -> np.ndarray:
        """`[order, 1]`: that of one bar, in bp."""
        session, _, asset = self._cells[0]
        return BP * self.sessions.volatility[session, asset]

    @cached_property
    def lengths(self) -> np.ndarray:
        """`[order, 1]`: the number of bars."""
        return self._cells[1].sum(1, keepdims=True)

    def aversion(self, benchmark: str) -> np.ndarray:
        """Return each order's `[order, 1]` risk aversion against this benchmark."""
        usual = URGENCY[benchmark] / (self.volatility * self.lengths**0.5)
        is_given = self.risk_aversion is not None and benchmark == self.benchmark
        return np.full_like(usual, self.risk_aversion) if is_given else usual

    @cached_property
    def impact_coefficients(self) -> tuple[np.ndarray, np.ndarray]:
        """`[order, 1]`: the cost of a bar's whole volume, and the order's lasting move."""
        (session, _, asset), sessions = self._cells[0], self.sessions
        daily = self.volatility / BP * (1 if sessions.is_daily else sessions.slots) ** 0.5
        size = self.parents[["quantity"]].to_numpy() / sessions.daily_volume[session, asset]
        impact = _IMPACT_PER_VOLATILITY * daily if self.impact is None else self.impact + 0 * daily
        return impact, self.lasting_impact * size

    def _tables(self) -> tuple[dict[str, Tensor], Tensor]:
        """Compute, by order and step, all that does not depend on the actions."""
        sessions, ((session, slot, asset), is_open) = self.sessions, self._cells
        volume, expected = self.by_order(sessions.volume), self.by_order(sessions.expected_volume)
        quantity, side = (self.parents[[name]].to_numpy() for name in ("quantity", "side"))
        (impact, lasting), curve = self.impact_coefficients, remaining(expected)
        is_due = np.arange(self.max_steps) >= self.lengths - 1
        cap = self.max_volume_share * volume / quantity if self.max_volume_share else volume > 0
        taken = np.where(volume > 0, quantity / volume.clip(min=1e-300), 0.0)
        table = {
            "share": shares_of(curve),
            "curve": curve,
            "is_due": is_due,
            "cap": cap,
            "price": self.prices,
            "move": BP * side * np.diff(self.prices, append=self.prices[:, -1:]),
            "market": np.roll(remaining(volume), -1, 1) * ~is_due * (self.benchmark == "vwap"),
            "impact": impact * taken**self.impact_exponent,
            # As in the ledger, a trade on no volume counts as all of it.
            "dry": impact * (volume == 0),
            "rate": self._rate("fee", self.fee) + self._rate("spread", self.spread) / 2,
            "lasting": lasting,
            "aversion": self.aversion(self.benchmark),
        }
        self._rows = torch.tensor(sessions.known[session, slot], device=self.device)
        self._assets = torch.tensor(asset[:, 0], device=self.device)
        pace = np.log((table["share"] * (self.lengths - np.arange(self.max_steps))).clip(0.1, 10))
        seen = [1 - 2 * curve, pace * is_open, np.arange(self.max_steps) / self.lengths * 2 - 1]
        if self.benchmark == "arrival":
            earlier = np.pad(self.by_order(sessions.returns), [(0, 0), (1, 0)])[:, :-1]
            earlier *= BP * side / self.volatility
            seen += [earlier.clip(-4, 4), (earlier.cumsum(1) / self.lengths**0.5).clip(-4, 4)]
        features = np.concatenate(
            [sessions.features()[session, slot, asset], np.stack(seen, -1)], -1
        )
        columns = np.stack(np.broadcast_arrays(*table.values()), -1).astype(np.float32)
        tensors = torch.from_numpy(columns).to(self.device).split(1, -1)
        return dict(zip(table, tensors, strict=True)), torch.tensor(
            features, dtype=torch.float32, device=self.device
        )

    def _rate(self, option: str, value: Any) -> np.ndarray:
        (session, slot, asset), bars = self._cells[0], self.bars
        if isinstance(value, str) and value in bars:
            table = bars[value].ffill().fillna(0.0).to_numpy() * (unit_in(value) or 1.0)
            rates = table[self.sessions.known[session, slot], asset]
        else:
            rates = np.array(per_asset(option, value, bars))[asset]
        AccountConfig().check_plausible(option, float(np.median(rates)))
        return rates

    def _make_specs(self) -> None:
        count, options = self.batch_size[0], {"device": self.device}
        whole = Unbounded((count,), dtype=torch.int64, **options)
        state = {name: Unbounded((count, 1), **options) for name in _STATE}
        self.state_spec = Composite(
            state, parent=whole.clone(), step=whole.clone(), shape=[count], **options
        )
        seen = {keys.OBSERVATION: Unbounded((count, self._features.shape[-1] + 2), **options)}
        seen |= {keys.BAR: whole.clone(), keys.ASSET: whole.clone()}
        self.observation_spec = self.state_spec.clone().update(seen)
        self.action_spec = Bounded(-1.0, 1.0, (count, 1), **options)
        self.reward_spec = Unbounded((count, 1), **options)

    def _set_seed(self, seed: int | None) -> None:
        self.draws = torch.tensor([(seed or 0) % 2**62, 0])

    def _reset(self, tensordict: TensorDictBase | None = None, **_: Any) -> TensorDictBase:
        count = self.batch_size[0]
        chosen = np.arange(count)
        if self.draws_at_random:
            chosen = np.random.default_rng(self.draws.tolist()).integers(
                len(self.parents), size=count
            )
            self.draws = self.draws + self.draws.new_tensor([0, 1])
        parent, zero = (
            torch.tensor(chosen, device=self.device),
            torch.zeros(count, 1, device=self.device),
        )
        return self._observe(parent, 0 * parent, dict.fromkeys(_STATE, zero) | {"left": zero + 1})

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        parent, step, left, pressure = map(tensordict.get, ("parent", "step", "left", "pressure"))
        now = {name: column[parent, step] for name, column in self._table.items()}
        if (wanted := tensordict.get(keys.ORDER, None)) is None:
            wanted = self.wanted(tensordict)
        traded = wanted.clamp_min(0).minimum(left).minimum(now["cap"]).lerp(left, now["is_due"])
        impact = (
            now["impact"] * traded ** (1 + self.impact_exponent) + (now["dry"] + pressure) * traded
        )
        impact, left = BP * now["price"] * impact, left - traded
        cost = impact + BP * now["price"] * now["rate"] * traded
        slippage = (left - now["market"]) * now["move"]
        reward = -cost - now["aversion"] * slippage.square()
        if self.benchmark == "arrival":  # less the curve's slippage, which over both sides is 0
            reward = reward - slippage + now["curve"] * (1 - now["share"]) * now["move"]
        pressure = (pressure + now["lasting"] * traded) * (1 - self.impact_decay)
        state = dict(zip(_STATE, (left, pressure, traded, impact, cost), strict=True))
        done = (step + 1 >= self.max_steps)[:, None]
        ends = {keys.REWARD: reward, keys.DONE: done, keys.TERMINATED: done}
        return self._observe(parent, (step + 1).clamp_max(self.max_steps - 1), state | ends)

    def wanted(self, step: TensorDictBase) -> Tensor:
        """Return the `[B, 1]` fraction of the parent order that a step's action asks for."""
        share = self._table["share"][step.get("parent"), step.get("step")]
        odds = share * (_REACH * step.get(keys.ACTION).view(-1, 1).clamp(-1, 1)).exp()
        return step.get("left") * odds / (odds + 1 - share)

    def _observe(self, parent: Tensor, step: Tensor, entries: dict[str, Tensor]) -> TensorDictBase:
        curve, left = self._table["curve"][parent, step], entries["left"]
        behind = [10 * (left - curve), 3 * ((left + 0.01) / (curve + 0.01)).log()]
        entries |= {
            "parent": parent,
            "step": step,
            keys.BAR: self._rows[parent, step],
            keys.ASSET: self._assets[parent],
        }
        entries[keys.OBSERVATION] = torch.cat([self._features[parent, step], *behind], -1)
        return TensorDict(entries, self.batch_size, self.device)


def remaining(volume: np.ndarray) -> np.ndarray:
    """Return the fraction of `[order, step]` volume that is still to come as each bar starts."""
    rest = volume[:, ::-1].cumsum(1)[:, ::-1]
    return rest / rest[:, :1].clip(min=1e-300)


def shares_of(left: np.ndarray) -> np.ndarray:
    """Return the share of what is `left` that a schedule trades in each bar."""
    return 1 - np.pad(left[:, 1:], [(0, 0), (0, 1)]) / left.clip(min=1e-300)


def window(
    sessions: Sessions, start: str | None, deadline: int | str | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return each session's first and last slot of an order, apart from any early close."""
    starts, count = pd.DataFrame(sessions.starts), len(sessions.starts)

    def since_open(time: str) -> np.ndarray:
        if sessions.bars.zone == "UTC" and clock_zone(sessions.bars) is None:
            raise UserError(
                f"The bars are in UTC, so {time} is unclear. Name its zone, as in "
                "data.timezone=America/New_York or data.timezone=UTC."
            )
        opens = starts[0] - starts[0].dt.normalize()
        ahead = (pd.Timedelta(f"{time}:00") - opens) % pd.Timedelta(days=1)
        length = pd.Timedelta(np.ptp(sessions.starts[0])) + sessions.bars.bar_size
        if (ahead > length).all():
            first = pd.Timestamp(sessions.starts[-1, 0])
            raise UserError(
                f"{time} is outside the session, {first:%H:%M} to {first + length:%H:%M}. Check "
                "it, and data.timezone."
            )
        return ahead.to_numpy()[:, None]

    elapsed = sessions.starts - sessions.starts[:, :1]
    first = (elapsed < since_open(start)).sum(1) if start else np.zeros(count, int)
    if isinstance(deadline, str):
        return first, (elapsed + sessions.bars.bar_size.to_numpy() <= since_open(deadline)).sum(
            1
        ) - 1
    if deadline and first.min() + deadline > sessions.slots:
        raise OptionError(
            "deadline", f"={deadline} is beyond a session's {sessions.slots} bars. Lower it."
        )
    return first, np.minimum(first + (deadline or sessions.slots), sessions.slots) - 1


def _parents(
    sessions: Sessions, period: Period, size: float, start: str | None, deadline: int | str | None
) -> pd.DataFrame:
    """List a purchase and a sale of each asset, in each session that lies within the period."""
    first, last = window(sessions, start, deadline)
    last, slots = np.minimum(last, sessions.closes), np.arange(sessions.slots)
    rows = np.where(sessions.rows < 0, sessions.rows.max(1, keepdims=True), sessions.rows)
    is_within = (rows.min(1) >= period.start) & (rows.max(1) < period.stop)
    is_open = (slots >= first[:, None]) & (slots <= last[:, None])
    trades = ((sessions.volume > 0) & is_open[..., None]).sum(1) >= 2
    is_member = sessions.bars.members[sessions.known[:, 0]]
    session, asset = np.nonzero(
        trades & is_member & (sessions.daily_volume > 0) & is_within[:, None]
    )
    if not len(session):
        raise UserError(
            f"The {period.name} period has no whole session with {MIN_HISTORY} earlier ones and "
            "two bars to trade. Use more data, or move data.valid_start, data.test_start or "
            "env.deadline."
        )
    columns = {"session": session, "asset": asset, "first": first[session], "last": last[session]}
    table = pd.DataFrame(columns).assign(quantity=size * sessions.daily_volume[session, asset])
    return pd.concat([table.assign(side=1), table.assign(side=-1)], ignore_index=True)
