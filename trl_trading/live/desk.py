"""One account that trades up to the newest bar, and can be put away and taken up again."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.envs import ExplorationType, Transform, TransformedEnv, set_exploration_type

from trl_trading import keys
from trl_trading.data.bars import ADJUSTMENT, Bars
from trl_trading.envs.finite import check_finite
from trl_trading.envs.state import ORDER_KEYS, Orders, State
from trl_trading.envs.wrapping import is_shipped, pipeline, trading_env
from trl_trading.errors import UserError
from trl_trading.evaluation.rollout import Agent
from trl_trading.ledger import Reason


@dataclass(frozen=True)
class Snapshot:
    """An account just after the decision on the bar at `time`, whose orders are still to fill."""

    time: pd.Timestamp
    tensors: dict[str, Tensor]


class Desk:
    """Steps `env`, which has one account and records, as a back-test does.

    Attributes:
        step: the latest decision, with what the policy saw and what it remembers.
    """

    def __init__(self, env: TransformedEnv, agent: Agent) -> None:
        self.env, self.base, self.agent = env, trading_env(env), agent
        self.step: TensorDictBase = env.reset()

    def begin(self) -> None:
        """Make a new account's first decision."""
        self._decide(self.step)

    def restore(self, snapshot: Snapshot, ratios: np.ndarray, owed: np.ndarray) -> None:
        """Go on from a snapshot of the env's first bar.

        Args:
            ratios: `[asset]`, the factor by which the vendor has rescaled past prices since.
            owed: `[asset]`, units to add after that, for a split that the vendor showed late.
        """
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
        self.base.adopt(state)
        self.step = TensorDict(tensors["step"].to_dict(), [1], self.base.device)
        self.step.update({keys.BAR: state.bar, keys.POSITION: state.position})
        self.step.set(keys.EQUITY, state.equity)
        for number, transform in self._remembering():
            if (memory := tensors.get(("transforms", number), None)) is not None:
                transform.load_state_dict(memory.to_dict(), strict=False)

    def advance(self) -> Iterator[None]:
        """Trade to the newest bar, pausing after each decision."""
        base, last = self.base, len(self.base.bars) - 1
        while (row := int(base.state.bar)) < last:
            with torch.no_grad():
                done = self.env.step(self.step.copy())
            check_finite(done.unsqueeze(1), self.env)
            if row + base.decide_every <= last:
                step = self.env.step_mdp(done).exclude(*ORDER_KEYS)
                # The data has ended, but the account has not.
                going_on = {keys.TRUNCATED: torch.zeros_like(step[keys.DONE])}
                self._decide(step.update(going_on | {keys.DONE: step[keys.TERMINATED]}))
                yield

    @property
    def decides(self) -> bool:
        """Whether the account is at a bar that the policy has decided on."""
        return bool(self.step[keys.BAR] == self.base.state.bar)

    def snapshot(self) -> Snapshot:
        assert self.decides
        parts = {
            "state": self.base.get_state()["accounts"],
            "step": self.step.to_dict(),
            "transforms": {number: dict(each.state_dict()) for number, each in self._remembering()},
        }
        flat = TensorDict(parts).flatten_keys("/").items()
        tensors = {k: v.cpu().clone().contiguous() for k, v in flat if isinstance(v, Tensor)}
        return Snapshot(self.base.bars.times[int(self.base.state.bar)], tensors)

    def orders(self) -> pd.DataFrame:
        """What to trade after this bar, in real units, as it would fill at this bar's close."""
        base, state = self.base, self.base.state
        row, asked = int(state.bar), Orders(torch.zeros_like(state.position))
        if self.decides:
            with torch.no_grad():
                asked = base.orders(self.env.transform.inv(self.step.copy()))
        state, asked, fill = base.preview(asked, base.market.tensor(real_units(base.bars, row)))
        wanted = state.position + (fill.quantity if base.scheme.whole_shares else asked.quantity)
        columns = {
            "quantity": fill.quantity,
            "target_weight": state._replace(position=wanted).weights,
            "weight": state.weights,
            "held": state.position,
            "price": state.price / base.market.tensor(base.market.multiplier),
            "cost": fill.cost,
            **{name: v for name in ("stop", "take") if (v := getattr(asked, name)) is not None},
        }
        table = pd.DataFrame({name: v[0].numpy(force=True) + 0.0 for name, v in columns.items()})
        table.loc[table["quantity"] == 0, table.columns.intersection(["stop", "take"])] = np.nan
        if not base.broker.short:
            table["target_weight"] = table["target_weight"].clip(lower=0)
        table.loc[~base.market.listed[row], "price"] = np.nan
        reasons = torch.as_tensor(fill.reason).masked_fill(~state.tradable, Reason.NO_PRICE)
        table["reason"] = [Reason(each).name.lower() for each in reasons[0].tolist()]
        table.insert(0, "asset", base.bars.assets)
        table.insert(0, "decided_at", base.bars.label(row))
        return table

    def _decide(self, step: TensorDictBase) -> None:
        with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
            self.step = self.agent(step)
        for key, value in self.step.items(True, True):
            if value.isnan().any():
                when = self.base.bars.label(int(step[keys.BAR]))
                raise UserError(f"{key} is NaN at {when}. Check the data and the transforms.")

    def _remembering(self) -> list[tuple[str, Transform]]:
        """Shipped transforms keep their memory in the step, and scalers are frozen."""
        return [
            (str(number), each)
            for number, each in enumerate(pipeline(self.env))
            if not is_shipped(each) and not hasattr(each, "frozen_copy")
        ]


def _credited(state: State, units: Tensor) -> State:
    position = state.position + units
    equity = state.equity + (units * state.price).sum(-1, keepdim=True)
    if state.entry is not None:  # what was paid stays the same
        diluted = (position * state.position > 0) & (units != 0)
        state = state._replace(entry=state.entry * (state.position / position).where(diluted, 1.0))
    return state._replace(position=position, equity=equity, peak=state.peak.maximum(equity))


def real_units(bars: Bars, row: int) -> np.ndarray:
    """`[asset]`: the real shares that one unit at adjusted prices stands for, on this row."""
    if ADJUSTMENT not in bars:
        return np.ones(len(bars.assets))
    if not np.isnan(factors := bars.array(ADJUSTMENT)[row]).any():
        return factors
    return bars[ADJUSTMENT].iloc[: row + 1].ffill().fillna(1.0).iloc[-1].to_numpy()
