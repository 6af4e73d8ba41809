"""One account that a walk-forward's policies trade in turn."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from torchrl.envs import Compose, Transform

from trl_trading import storage
from trl_trading.app.assembly import parts
from trl_trading.app.config.compose import Config
from trl_trading.app.stored.policy_folder import SavedPolicy
from trl_trading.app.stored.restore import fitted, restored_transforms
from trl_trading.app.work.folds import TABLE, home
from trl_trading.data import Bars, Period
from trl_trading.envs import Pieces, TradingEnv
from trl_trading.envs.fitness import check_transforms
from trl_trading.envs.lean import LeanEnv
from trl_trading.envs.wrapping import trading_env
from trl_trading.errors import UserError
from trl_trading.evaluation.rollout import play
from trl_trading.policies import Policy, Specs
from trl_trading.policies.ensemble import Ensemble
from trl_trading.policies.record import TrainingRecord


class Leg(NamedTuple):
    """A fold's chosen policies, whose mean action decides from `start` to the next leg's."""

    start: str
    members: list[SavedPolicy]

    def on(
        self, base: TradingEnv, config: Config, passed: Sequence[Transform] = ()
    ) -> tuple[Policy, LeanEnv]:
        """Its policy, and `base` as seen through the statistics that were fitted for it."""
        transforms = restored_transforms(self.members[0], config, passed)
        check_transforms(base, transforms)
        env = LeanEnv(base, Compose(*transforms).to(base.device))
        each = [fitted(saved, saved.policy(), Specs.of(env)) for saved in self.members]
        return (Ensemble(each) if len(each) > 1 else each[0]).to(base.device), env


def read_legs(folder: Path) -> list[Leg]:
    """The legs of the walk-forward in `folder`. The last starts after the bars that it had."""
    if not (folder / TABLE).is_file():
        raise UserError(f"The walk-forward in {folder} is not finished. Resume it.")
    legs = []
    with storage.reading(folder / TABLE):
        rows = pd.read_csv(folder / TABLE, dtype=str, na_filter=False)[["test_start", "chosen"]]
        if rows["test_start"].iloc[-1] or not rows["chosen"].iloc[-1]:
            raise ValueError("it lacks the last fold")
    for number, (start, chosen) in enumerate(rows.to_numpy()):
        members = [SavedPolicy.open(home(folder, number, name)) for name in chosen.split("+")]
        legs.append(Leg(start or members[0].market["test_start"], members))
    return legs


def record_of(legs: Sequence[Leg]) -> TrainingRecord:
    """Each leg trades after what it has seen, so only the first can be given seen bars."""
    warnings = (each for leg in legs for saved in leg.members for each in saved.record.warnings)
    return legs[0].members[0].record | TrainingRecord(warnings=tuple(warnings))


def trade(
    legs: Sequence[Leg], config: Config, bars: Bars, first: int, passed: Sequence[Transform] = ()
) -> TradingEnv:
    """The env, with its journal, once its account has gone from row `first` to the last."""
    period = Period("test", first, len(bars), range(first))
    base = trading_env(parts.market_env(config, bars, period, (), Pieces()))
    base = base.replace(num_envs=1, record=True)
    base.carries_over = True
    handovers = bars.times.searchsorted(pd.DatetimeIndex([leg.start for leg in legs[1:]]))
    last = len(bars) - 1
    for leg, stop in zip(legs, [*handovers.clip(max=last).tolist(), last], strict=True):
        if stop > (first if base.journal is None else int(base.state.bar)):
            policy, env = leg.on(base, config, passed)
            env.reset()  # the first row is known once the transforms have asked for their history
            for _ in play(env, policy, stop - int(base.state.bar)):
                pass
    return base
