"""A trading session: one account that trades up to the newest bar, and can be stored."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.envs import Transform

from trl_trading import keys
from trl_trading.envs.account import ORDER_KEYS, Orders
from trl_trading.envs.attributes import AttributeState
from trl_trading.envs.checks import check_finite
from trl_trading.envs.transformed import (
    TransformedTradingEnv,
    load_state,
    pipeline,
    set_training,
    trading_env,
)
from trl_trading.errors import UserError
from trl_trading.ledger import History, Kind, Ledger, State, Targets, types
from trl_trading.policies.agent import Agent
from trl_trading.utils.parts import is_pure

Decision = tuple[State, Orders]  # of one account
# A snapshot's entries by asset, with their values for an asset that is new to the account.
_PER_ASSET = {f"state/{name}": 0 for name in ("position", "tradable", "stop", "take")}
_PER_ASSET |= {"state/price": 1, "state/entry": 1, "state/stopped_at": -1}
_PER_ASSET |= {f"decided/{key}": 0 for key in ORDER_KEYS}
_HOLD = Targets(torch.zeros(()), Kind.HOLD)


@dataclass(frozen=True)
class Snapshot:
    """An account just after the decision on the bar at `time`, whose orders are still to fill."""

    time: pd.Timestamp
    tensors: dict[str, Tensor]

    def on_assets(self, before: Sequence[str], assets: Sequence[str]) -> "Snapshot":
        """Return the account and its orders on `assets`, which include those it had `before`."""
        if list(before) == list(assets):
            return self
        columns, tensors = [list(assets).index(name) for name in before], dict(self.tensors)
        for key, blank in _PER_ASSET.items():
            if (old := tensors.get(key)) is not None:
                tensors[key] = old.new_full((1, len(assets)), blank)
                tensors[key][:, columns] = old
        return Snapshot(self.time, tensors)


class TradingSession:
    """Steps `env`, which has one account and records, as a back-test does.

    The policy, the overlays and the scheme run once for each decision. Its orders are then shown,
    stored and executed as they are.

    Attributes:
        step: the latest decision, with what the policy saw and what it remembers.
    """

    _decided: TensorDictBase  # `step` after the overlays and the scheme, with their orders

    def __init__(self, env: TransformedTradingEnv, agent: Agent) -> None:
        self.env, self.base, self.agent = env, trading_env(env), agent
        agent.attach(env)
        self._act, self._attributes = agent.decide, AttributeState(env)
        self.step: TensorDictBase = set_training(env, False).reset()

    def begin(self) -> None:
        """Make a new account's first decision."""
        self._decide(self.step)

    def open_with(self, cash: Tensor, position: Tensor) -> None:
        """Make the first decision of a new account that has this cash and these positions."""
        state = self.base.state
        equity = cash + (position * state.price).sum(-1, keepdim=True)
        if equity <= 0:
            raise UserError("The account has nothing to trade with. Pay money into it first.")
        cash = equity if self.base.account.futures else cash
        books = {"cash": cash, "position": position, "equity": equity}
        self.base.restart(state._replace(**books, initial=equity, peak=equity))
        self._begin_as_it_is()

    def take_over(
        self, snapshot: Snapshot, ratios: np.ndarray, owed: np.ndarray, pending: np.ndarray
    ) -> None:
        """Go on from another policy's snapshot: fill its orders, and decide at the newest bar.

        Args:
            ratios, owed: as for `restore`.
            pending: `[asset]`, the units ordered, for a snapshot that was stored without them.
        """
        base, fresh = self.base, self.base.state
        tensors = self._adopt(snapshot, ratios, owed)
        stops = ("entry", "stop", "take", "stopped_at")
        if base.state.entry is None:
            base.adopt(base.state._replace(**{name: getattr(fresh, name) for name in stops}))
        orders = Orders(base.market.tensor(pending[None] / ratios))
        if pending.any() and "decided" in tensors:
            orders = Orders(*(tensors["decided"].get(key, None) for key in ORDER_KEYS))
            ratio = base.market.tensor(ratios)
            limit = None if orders.limit is None else orders.limit * ratio
            orders = orders._replace(quantity=orders.quantity / ratio, limit=limit)
        if bars := len(base.bars) - 1 - int(fresh.bar):
            self._hold(orders, bars)
        if fresh.entry is None:  # the old policy's stops end with it
            base.adopt(base.state._replace(entry=None, stop=None, take=None, stopped_at=None))
        self._begin_as_it_is()

    def restore(self, snapshot: Snapshot, ratios: np.ndarray, owed: np.ndarray) -> None:
        """Go on from a snapshot of the env's first bar.

        Args:
            ratios: `[asset]`, the factor by which the vendor has rescaled past prices since.
            owed: `[asset]`, units to add after that, for a split that the vendor showed late.
        """
        tensors = self._adopt(snapshot, ratios, owed)
        state, ratio = self.base.state, self.base.market.tensor(ratios)
        self.step = TensorDict(tensors["step"].to_dict(), [1], self.base.device)
        books = {keys.BAR: state.bar, keys.POSITION: state.position, keys.EQUITY: state.equity}
        self.step.update(books)
        for number, transform in self._remembering():
            if (memory := tensors.get(("transforms", number), None)) is not None:
                load_state(transform, memory.to_dict())
        if (text := snapshot.tensors.get("attributes")) is not None:
            self._attributes.loads(text.numpy().tobytes().decode())
        if "decided" in tensors and not owed.any():
            decided = TensorDict(tensors["decided"].to_dict(), [1], self.base.device)
            self._decided = decided.update(books | {keys.ORDER: decided[keys.ORDER] / ratio})
            if keys.ORDER_LIMIT in decided:
                decided[keys.ORDER_LIMIT] = decided[keys.ORDER_LIMIT] * ratio
        else:  # it was stored without its orders, or they were sized on false prices
            if self.agent.kind == "strategy":  # its step holds those orders
                self.step = self._act(self.step)
            with torch.no_grad():
                self._decided = self.env.decide(self.step)

    def advance(self) -> Iterator[bool]:
        """Trade to the newest bar. After each decision, it yields whether that is the last."""
        base, last = self.base, len(self.base.bars) - 1
        while (row := int(base.state.bar)) < last:
            done = self._execute()
            if not _is_finite(done):
                check_finite(done.unsqueeze(1), self.env)
            if (due := base.schedule.next_after(row)) <= last:
                step = self.env.step_mdp(done).exclude(*ORDER_KEYS)
                # The data has ended, but the account has not.
                going_on = {keys.TRUNCATED: torch.zeros_like(step[keys.DONE])}
                self._decide(step.update(going_on | {keys.DONE: step[keys.TERMINATED]}))
                yield base.schedule.next_after(due) > last

    @property
    def decides(self) -> bool:
        """Whether the account is at a bar that the policy has decided on."""
        return int(self.step.get(keys.BAR)) == int(self.base.state.bar)

    @property
    def places_orders(self) -> bool:
        """Whether that decision counts, which it does not between the ends of two months."""
        return self.decides and bool(self.base.places_orders(self.base.state.bar))

    def snapshot(self) -> Snapshot:
        assert self.decides
        parts = {
            "state": self.base.get_state()["accounts"],
            "step": self.step.to_dict(),
            "places_orders": torch.tensor([self.places_orders]),
            "decided": self._decided.to_dict(),
            "attributes": torch.tensor([*self._attributes.dumps().encode()], dtype=torch.uint8),
            "transforms": {number: dict(each.state_dict()) for number, each in self._remembering()},
        }
        flat = TensorDict(parts).flatten_keys("/").items()
        tensors = {k: v.cpu().clone().contiguous() for k, v in flat if isinstance(v, Tensor)}
        return Snapshot(self.base.bars.times[int(self.base.state.bar)], tensors)

    def decision(self) -> Decision:
        """Return the account at this bar, and the orders that it has placed there."""
        base, state = self.base, self.base.state
        if self.places_orders:
            return state, base.orders(self._decided)
        return state, Orders(torch.zeros_like(state.position))

    def _adopt(self, snapshot: Snapshot, ratios: np.ndarray, owed: np.ndarray) -> TensorDictBase:
        """Give the env the snapshot's account, and return all of the snapshot's tensors."""
        tensors = TensorDict(snapshot.tensors, device=self.base.device).unflatten_keys("/")
        now, ratio = self.base.state, self.base.market.tensor(ratios)
        state = State(**tensors["state"])
        shift = now.bar - state.bar
        state = state._replace(
            bar=now.bar, end=now.end, position=state.position / ratio, price=state.price * ratio
        )
        if state.entry is not None and state.stopped_at is not None:
            stopped_at = torch.where(state.stopped_at < 0, -1, state.stopped_at + shift)
            state = state._replace(entry=state.entry * ratio, stopped_at=stopped_at)
        if owed.any():
            state = _credited(state, self.base.market.tensor(owed))
        self.base.restart(state)
        self.base.starts_new = bool(tensors.get("places_orders", False))
        return tensors

    def _begin_as_it_is(self) -> None:
        """Decide for the account as it stands, with a policy and transforms that start afresh."""
        state = self.base.state
        self.base.carries_over = True
        self.base.adopt(state._replace(tradable=self.base.market.tradable[state.bar]))
        self.agent.take_over(int(state.bar))
        self._decide(self.env.reset())

    def _execute(self) -> TensorDictBase:
        """Fill the latest decision's orders, and move on to the next decision."""
        with torch.no_grad():
            return self.env.execute(self.step, self._decided)

    def _hold(self, orders: Orders, bars: int) -> None:
        """Fill these orders, and move on by `bars` with no decision."""
        self.base.run(orders.targets(), bars, bars)

    def _decide(self, step: TensorDictBase) -> None:
        self.step = self._act(step)
        for key, value in self.step.items(True, True):
            if value.is_floating_point() and math.isnan(value.abs().sum()):
                when = self.base.bars.label(int(step[keys.BAR]))
                raise UserError(f"{key} is NaN at {when}. Check the data and the transforms.")
        with torch.no_grad():
            self._decided = self.env.decide(self.step)

    def _remembering(self) -> list[tuple[str, Transform]]:
        """Pure transforms keep their memory in the step, and scalers are frozen."""
        return [
            (str(number), each)
            for number, each in enumerate(pipeline(self.env))
            if not is_pure(each) and not hasattr(each, "frozen_copy")
        ]


class _BookedLedger(Ledger):
    """Fills nothing. It takes each close's cash and positions from the books, and marks them.

    Attributes:
        scale: `[row]`, by which the books are multiplied, so that a transfer is no return.
    """

    def __init__(self, ledger: Ledger, first: int, cash: np.ndarray, units: np.ndarray) -> None:
        simulated = ("payout", "delisted", "schedule", "accrual")
        unused = {name: getattr(ledger.market, name)[:0] for name in simulated}
        settings = {**ledger.settings, "on_margin": False}
        super().__init__(ledger.market._replace(**unused), settings, ledger.asset_settings)
        self.first, self.cash, self.units, self.scale = first, cash, units, np.ones(len(cash))

    def run(
        self, state: State, targets: Targets, bars: int, every: int = 1, record: bool = False
    ) -> tuple[State, History]:
        history = super().run(state, _HOLD, bars, bars, True)[1]
        for step in range(1, bars + 1):
            row, halted = int(state.bar) + 1 - self.first, state.halted
            position = state.position.new_tensor(self.units[None, row] * self.scale[row])
            cash = torch.full_like(state.cash, self.cash[row] * self.scale[row])
            equity = cash + (position * state.price).sum(-1, keepdim=True)
            booked = state._replace(cash=cash, position=position, equity=equity, halted=halted * 0)
            state, marked = super().run(booked, _HOLD, 1, 1, True)
            state = state._replace(halted=halted.where(halted > 0, state.halted))
            history.arrays.totals[:, step] = marked.arrays.totals[:, 1]
            history.arrays.totals[types.HALTED, step] = int(state.halted)
            history.arrays.holdings[:, step] = marked.arrays.holdings[:, 1]
        return state, history._replace(fills=history.fills[:0])


class BrokerSession(TradingSession):
    """A session whose fills are the broker's. Call `follow` before it trades."""

    def follow(self, cash: np.ndarray, units: np.ndarray, growth: np.ndarray) -> None:
        """Take the books of each close from the account's bar on.

        Args:
            growth: the factor by which that bar's transfers changed the equity.
        """
        self._booked = _BookedLedger(self.base.ledger, int(self.base.state.bar), cash, units)
        self._growth = growth

    def restate(self, highest: float) -> None:
        """Take the account at its bar from the books, whose past has been corrected."""
        state, booked = self.base.state, self._booked
        position = state.position.new_tensor(booked.units[:1])
        cash = torch.full_like(state.cash, booked.cash[0])
        equity = cash + (position * state.price).sum(-1, keepdim=True)
        cash = equity if self.base.account.futures else cash
        peak = torch.full_like(equity, highest)
        self.base.adopt(state._replace(cash=cash, position=position, equity=equity, peak=peak))

    def _execute(self) -> TensorDictBase:
        base, row = self.base, int(self.base.state.bar)
        end = min(base.schedule.next_after(row), len(base.bars) - 1)
        return self._on_books(end - row, super()._execute)

    def _hold(self, orders: Orders, bars: int) -> None:
        self._on_books(bars, lambda: self.base.run(None, bars, bars))

    def _on_books(self, bars: int, move: Callable[[], Any]) -> Any:
        """Move on by `bars`, as if their transfers had been in the account all along."""
        base, booked, state = self.base, self._booked, self.base.state
        row = int(state.bar) - booked.first
        later = self._growth[row + 1 : row + bars + 1]
        booked.scale[row : row + bars + 1] = np.append(later[::-1].cumprod()[::-1], 1.0)
        if (scale := float(booked.scale[row])) != 1:
            money = ("cash", "position", "equity", "initial", "peak")
            base.adopt(state._replace(**{name: getattr(state, name) * scale for name in money}))
            for step in self.step, getattr(self, "_decided", self.step):
                state = base.state
                step.update({keys.CASH: state.cash, keys.EQUITY: state.equity})
                step.set(keys.POSITION, state.position)
        simulator, base.ledger = base.ledger, booked
        try:
            return move()
        finally:
            base.ledger = simulator


def _is_finite(step: TensorDictBase) -> bool:
    values = (each for each in step.values(True, True) if each.is_floating_point())
    return all(math.isfinite(each if each.numel() == 1 else each.sum()) for each in values)


def _credited(state: State, units: Tensor) -> State:
    position = state.position + units
    equity = state.equity + (units * state.price).sum(-1, keepdim=True)
    if state.entry is not None:  # what was paid stays the same
        diluted = (position * state.position > 0) & (units != 0)
        state = state._replace(entry=state.entry * (state.position / position).where(diluted, 1.0))
    return state._replace(position=position, equity=equity, peak=state.peak.maximum(equity))
