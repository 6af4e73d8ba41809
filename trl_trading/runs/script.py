"""Making a run folder from a policy that the user has trained."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from tensordict.nn import TensorDictModuleBase
from torch import nn
from torchrl.envs import EnvBase

from trl_trading import keys
from trl_trading.data import Period, Periods
from trl_trading.envs import SequentialEpisodes, TradingEnv, derive
from trl_trading.envs.transformed import trading_env
from trl_trading.errors import UserError
from trl_trading.evaluation import Validation
from trl_trading.evaluation.runner import run_episode
from trl_trading.experiment.compose import compose
from trl_trading.experiment.config import Config
from trl_trading.experiment.data import make_periods
from trl_trading.experiment.describe import describe_env
from trl_trading.experiment.experiment import Experiment, PathLike
from trl_trading.experiment.run_folder import (
    Run,
    output_folder,
)
from trl_trading.policies.agent import Agent, TrainingRecord, as_agent
from trl_trading.policies.module import as_policy
from trl_trading.runs.writer import RUN_FILES, RunWriter
from trl_trading.tasks.trading.task import TradingTask

_CHECKED_DECISIONS = 40


def save_run(
    policy: TensorDictModuleBase,
    env: EnvBase,
    folder: PathLike,
    *,
    rebuild: Callable[[], nn.Module] | str | None = None,
    curve: Sequence[dict[str, float]] | pd.DataFrame = (),
) -> Run:
    """Make a run folder from any `TensorDictModule` that was trained on `env`, and test it.

    Args:
        rebuild: for a module that cannot be traced, an importable function that builds it again.
        curve: the learning curve, such as `Trainer.curve`: rows of numbers, each with its "frames".
            The report plots "train_reward" and "valid_reward".
    """
    if not isinstance(policy, TensorDictModuleBase):
        raise UserError("save_run takes a TensorDictModule. Wrap the network in one.")
    base, curve, folder = trading_env(env), _curve_table(curve), Path(folder).expanduser()
    base.require_as_made()
    origin = base.origin.config if base.origin else Config.of(compose())
    config = replace(describe_env(env, origin), loss={}, init=None, device="cpu", out=str(folder))
    record = as_agent(policy).seen or TrainingRecord()
    config, periods = _periods(config, base, record)
    is_given = not (base.origin and base.origin.bars is base.bars)
    experiment = Experiment(config, base.bars if is_given else None).replace(bars=base.bars)
    with output_folder(config, "", RUN_FILES), experiment.isolated():
        sample = partial(derive, env, period=periods.train, episodes=SequentialEpisodes())
        agent, name = as_policy(policy, sample(), rebuild), type(policy).__name__
        weights = b"".join(v.numpy(force=True).tobytes() for v in agent.state_dict().values())
        digest = hashlib.sha256(weights).hexdigest()[:8]
        task = TradingTask(experiment.configured(policy={"module": name, "weights": digest}))
        task.periods = periods
        task.check([*record.warnings, *base.bars.warnings])
        writer = RunWriter(task, task.config)
        with writer.whole():
            writer.keep_data()
            writer.write_config()
            loaded = writer.reloaded(writer.write_agent(agent, env, agent.specs), env)
            _check_same_actions(policy, sample(), *loaded)
            frames = kept_at = int(curve["frames"].iloc[-1]) if len(curve) else 0
            score = None
            if task.splits:
                figures = Validation(loaded[1], periods.valid)(loaded[0])
                score, (curve, kept_at) = figures["score"], _with_validation(curve, figures, frames)
            outcomes = writer.evaluate(valid=loaded, test=loaded)
            writer.write_results(name, outcomes, curve, "Trained in a script.", kept_at)
            writer.write_info(True, frames, score)
    return Run(folder)


def _with_validation(
    curve: pd.DataFrame, figures: dict[str, float], frames: int
) -> tuple[pd.DataFrame, int]:
    """Return the curve with these validation figures, and the frames at which they were reached."""
    if "valid_score" in curve:
        is_kept = np.isclose(curve["valid_score"], figures["score"], rtol=1e-3)
        return curve, int(curve["frames"][is_kept].iloc[0]) if is_kept.any() else frames
    last = pd.DataFrame([figures]).add_prefix("valid_").assign(frames=frames)
    last = last.drop(columns=curve.columns.drop("frames"), errors="ignore")
    curve = curve.merge(last, how="outer") if len(curve) else last
    return curve.set_index("frames").reset_index(), frames


def _curve_table(curve: Sequence[dict[str, float]] | pd.DataFrame) -> pd.DataFrame:
    try:
        table = pd.DataFrame(curve)
        table = table.reset_index(drop=table.index.name != "frames")
        table = table.map(lambda value: float(value.detach() if torch.is_tensor(value) else value))
        return table.astype({"frames": int}) if len(table) else pd.DataFrame({"frames": []})
    except (KeyError, RuntimeError, TypeError, ValueError):
        raise UserError(
            'curve should be rows of single numbers, each with its "frames", such as '
            '[{"frames": 1000, "train_reward": 0.1}].'
        ) from None


def _periods(config: Config, env: TradingEnv, record: TrainingRecord) -> tuple[Config, Periods]:
    """Return periods whose test lies after all that the policy may have seen, and their config."""
    bars, period = env.bars, env.period
    trained = period if period.name == "train" else Period("train", 0, period.fit.stop, period.fit)
    seen = max(trained.stop, period.stop if env.has_traded else 0)
    if (end := record.end_on(bars)) is not None:
        seen = max(seen, int(bars.times.searchsorted(pd.Timestamp(end))))
    usual = make_periods(config, bars)
    if usual.valid.start == trained.stop and usual.test.start >= seen:
        return config, usual._replace(train=trained)
    test = max(seen, (trained.stop + len(bars)) // 2)
    if min(test - trained.stop, len(bars) - test) < 2:  # it has learnt on all bars, for `orders`
        empty = Period("test", len(bars), len(bars), trained.fit)
        return config, Periods(trained, empty, empty)
    starts = {"valid_start": bars.label(trained.stop), "test_start": bars.label(test)}
    config = replace(config, data=config.data | starts)
    return config, make_periods(config, bars)._replace(train=trained)


def _check_same_actions(
    module: TensorDictModuleBase, env: EnvBase, loaded: Agent, reloaded: EnvBase
) -> None:
    base, reloaded = trading_env(env), derive(reloaded, episodes=SequentialEpisodes())
    bars = min(_CHECKED_DECISIONS * base.decide_every, base.plan.length)
    own, again = (
        torch.stack(
            [
                step.get(keys.ACTION)[0].cpu().double().flatten()
                for step in run_episode(each, agent, bars)
            ]
        )
        for each, agent in ((env, module), (reloaded, loaded))
    )
    if own.shape != again.shape or not torch.allclose(own, again, rtol=1e-3, atol=1e-4):
        raise UserError(
            "The policy would act differently once it is loaded, so nothing was saved. Check that "
            "its recurrent state starts from zeros and has a primer in the env, and that each "
            "transform keeps its arguments in attributes of the same names, or is named in the "
            "config. Or pass rebuild=."
        )
