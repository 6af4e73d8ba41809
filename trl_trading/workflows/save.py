"""Making a run folder from a policy that the user has trained."""

import hashlib
import tempfile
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

from trl_trading import keys, storage
from trl_trading.artifacts.policy import SavedPolicy
from trl_trading.artifacts.provenance import provenance
from trl_trading.artifacts.restore import restored_transforms
from trl_trading.artifacts.run import (
    OWN_BARS,
    RUN_FORMAT,
    keep_bars,
    library_versions,
    output_folder,
    with_absolute_paths,
)
from trl_trading.config.builders import market_env
from trl_trading.config.data import make_index, make_periods
from trl_trading.config.describe import describe_env
from trl_trading.config.schema import Config
from trl_trading.data import Period, Periods
from trl_trading.envs import SequentialEpisodes, TradingEnv, derive
from trl_trading.envs.transformed import trading_env
from trl_trading.errors import UserError
from trl_trading.evaluation import Validation, evaluate
from trl_trading.evaluation.runner import run_episode
from trl_trading.policies.module import as_policy
from trl_trading.policies.policy import DeterministicAgent, TrainingRecord
from trl_trading.process import isolated
from trl_trading.reporting.pages import training_report
from trl_trading.workflows.audit import audit_before_training
from trl_trading.workflows.tasks import describe_periods

_CHECKED_DECISIONS = 40


def save_module(
    module: TensorDictModuleBase,
    env: EnvBase,
    folder: Path,
    defaults: Config,
    rebuild: Callable[[], nn.Module] | str | None,
    curve: Sequence[dict[str, float]] | pd.DataFrame,
) -> None:
    """Write the run folder, whole or not at all.

    Args:
        defaults: the config for what an env that was built from plain objects does not say.
    """
    if not isinstance(module, TensorDictModuleBase):
        raise UserError("save_run takes a TensorDictModule. Wrap the network in one.")
    base, curve = trading_env(env), _curve_table(curve)
    origin = base.origin.config if base.origin else defaults
    config = replace(describe_env(env, origin), loss={}, init=None, device="cpu", out=str(folder))
    record = DeterministicAgent(module).record or TrainingRecord()
    config, periods = _periods(with_absolute_paths(config), base, record)
    written = ("valid", "test", "curve.csv", OWN_BARS)
    with output_folder(config, "", written) as folder, isolated(config.seed, config.threads):
        sample = partial(derive, env, period=periods.train, episodes=SequentialEpisodes())
        policy = as_policy(module, sample(), rebuild)
        weights = b"".join(v.numpy(force=True).tobytes() for v in policy.state_dict().values())
        named = {
            "module": type(module).__name__,
            "weights": hashlib.sha256(weights).hexdigest()[:8],
        }
        config = replace(config, policy=named)
        warnings = [
            *record.warnings,
            *base.bars.warnings,
            *audit_before_training(config, base.bars, ()),
        ]
        with storage.staging(folder) as stage:
            if not (base.origin and base.origin.bars is base.bars):
                config = keep_bars(config, base.bars, stage, folder)
            market = describe_periods(base.bars, periods)
            saved = SavedPolicy(
                stage / "policy",
                config,
                policy.specs,
                market,
                [],
                module=policy.description,
                warnings=[*dict.fromkeys(warnings)],
            )
            with tempfile.TemporaryDirectory(dir=stage) as scratch:
                replace(saved, folder=Path(scratch, "policy")).write(policy, env)
                Path(scratch, "policy").rename(saved.folder)
            saved = SavedPolicy.open(saved.folder)
            again = market_env(config, base.bars, periods.train, restored_transforms(saved, config))
            _check_same_actions(module, sample(), saved, again)
            _write_results(saved, again, periods, curve, folder.name)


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
    module: TensorDictModuleBase, env: EnvBase, saved: SavedPolicy, reloaded: EnvBase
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
        for each, agent in ((env, module), (reloaded, saved.policy()))
    )
    if own.shape != again.shape or not torch.allclose(own, again, rtol=1e-3, atol=1e-4):
        raise UserError(
            "The policy would act differently once it is loaded, so nothing was saved. Check that "
            "its recurrent state starts from zeros and has a primer in the env, and that each "
            "transform keeps its arguments in attributes of the same names, or is named in the "
            "config. Or pass rebuild=."
        )


def _write_results(
    saved: SavedPolicy, env: EnvBase, periods: Periods, curve: pd.DataFrame, name: str
) -> None:
    folder, config, policy = saved.folder.parent, saved.config, saved.policy()
    data_hash, score = trading_env(env).bars.fingerprint(), None
    frames = int(curve["frames"].iloc[-1]) if len(curve) else 0
    if periods.test.start < periods.test.stop:
        figures = Validation(env, periods.valid)(policy)
        score, kept_at = figures["score"], frames
        if "valid_score" not in curve:
            last = pd.DataFrame([figures]).add_prefix("valid_").assign(frames=frames)
            last = last.drop(columns=curve.columns.drop("frames"), errors="ignore")
            curve = curve.merge(last, how="outer") if len(curve) else last
        elif (is_kept := np.isclose(curve["valid_score"], score, rtol=1e-3)).any():
            kept_at = int(curve["frames"][is_kept].iloc[0])
        valid = evaluate(policy, env, periods.valid, judged=False)
        test = evaluate(policy, env, periods.test, index=make_index(config))
        for period, result in ("valid", valid), ("test", test):
            (folder / period).mkdir()
            result.write(folder / period)
        title = f"{config.policy['module']} in {name}"
        report = training_report(title, valid, test, curve, kept_at)
        report.write(folder / "report.html", provenance(config, data_hash))
    curve.set_index("frames").to_csv(folder / "curve.csv")
    storage.write_text(folder / "config.yaml", config.to_yaml())
    info: dict[str, object] = {
        "format": RUN_FORMAT,
        "finished": True,
        "loss": None,
        "frames": frames,
    }
    info |= {"valid_score": score, "warnings": saved.warnings, "data_hash": data_hash}
    storage.write_json(folder / "run.json", info | {"versions": library_versions()})
