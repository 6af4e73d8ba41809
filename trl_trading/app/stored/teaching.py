"""From the text that names a teacher to the teacher."""

from pathlib import Path

import pandas as pd
import torch
from torchrl.envs import EnvBase

from trl_trading.app.stored.policy_folder import SavedPolicy
from trl_trading.app.stored.restore import fitted, restored_transforms
from trl_trading.envs.actions import ActionsFile
from trl_trading.envs.wrapping import pipeline, trading_env
from trl_trading.errors import UserError
from trl_trading.evaluation.baselines import BASELINES, as_agent
from trl_trading.losses import Teacher
from trl_trading.policies import Specs
from trl_trading.transforms import Normalize


def find_teacher(name: str, env: EnvBase, test_start: str | None) -> Teacher:
    """A baseline's name, a run or policy folder, or an actions file."""
    if name in BASELINES:
        return Teacher(as_agent(BASELINES[name], trading_env(env)))
    if (path := Path(name).expanduser()).is_dir():
        saved = SavedPolicy.open(path)
        theirs = saved.market.get("test_start")
        if theirs and test_start and pd.Timestamp(theirs) > pd.Timestamp(test_start):
            raise UserError(
                f"The teacher in {path} learnt from bars up to {theirs}, so it would pass on what "
                f"it knows of the test period, from {test_start}. Train it on earlier bars."
            )
        return _from_policy(saved, env)
    if not path.is_file():
        raise UserError(
            f"There is no teacher {name!r}. Give an actions file, a run folder, or one of "
            f"{', '.join(BASELINES)}."
        )
    base = trading_env(env)
    file = ActionsFile(path, base)
    rows = range(max(file.first, base.period.start), min(file.last + 2, base.period.stop))
    if len(rows) < 2:
        raise UserError(f"{path} has no actions in the training period. Use earlier ones.")
    return Teacher(file, rows)


def _from_policy(saved: SavedPolicy, env: EnvBase) -> Teacher:
    specs, known = Specs.of(env), saved.specs.observations
    if saved.market:
        base = trading_env(env)
        same_clock = saved.market["bar_seconds"] == base.bars.bar_size.total_seconds()
        theirs = _statistics(restored_transforms(saved, saved.config))
        ours = _statistics(pipeline(env))
        if not same_clock or not all(
            name in ours and ours[name].shape == values.shape and torch.allclose(ours[name], values)
            for name, values in theirs.items()
        ):
            raise UserError(
                f"The teacher in {saved.folder} was trained on other data or other features, so it "
                "would misread these. Use the same data, periods and transforms as it had."
            )
    shown = specs.seeing({key: shape for key, shape in specs.observations.items() if key in known})
    return Teacher(fitted(saved, saved.policy(), shown).to(env.device))


def _statistics(transforms: list) -> dict[str, torch.Tensor]:
    return {k: v for t in transforms if isinstance(t, Normalize) for k, v in t.statistics.items()}
