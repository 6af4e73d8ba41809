"""Restoring a saved policy and its env, on the training data or on other data."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pandas as pd
from torchrl.envs import EnvBase, Transform, TransformedEnv

from trl_trading.artifacts.code import named_parts, refuse_edits
from trl_trading.artifacts.policy import SavedPolicy
from trl_trading.artifacts.run import Run, saved_config
from trl_trading.artifacts.strategy import load_strategy
from trl_trading.config.builders import (
    check_split,
    config_env,
    gym_env,
    make_transforms,
    market_env,
    named_transforms,
    overlays_of,
)
from trl_trading.config.data import data_options, is_gym, make_bars
from trl_trading.config.instantiate import config_prefix
from trl_trading.config.schema import Config
from trl_trading.data import Bars, Period, periods
from trl_trading.data.periods import row_at
from trl_trading.envs import SequentialEpisodes
from trl_trading.envs.episodes import Episodes
from trl_trading.envs.transformed import trading_env, untrained_clones
from trl_trading.errors import UserError
from trl_trading.policies import Policy, Specs
from trl_trading.policies.specs import Key, Shape
from trl_trading.strategies.agents import StrategyAgent
from trl_trading.transforms import Overlay

Kinds = tuple[type[Transform], ...]
log = logging.getLogger(__name__)


def make_env(
    cfg: Mapping[Any, Any] | Config | str | os.PathLike[str],
    split: str = "train",
    *,
    bars: Bars | pd.DataFrame | None = None,
    transforms: Sequence[Transform] = (),
) -> TransformedEnv:
    """Build the env of a config or of a run, with `env.num_envs` accounts.

    On "train" accounts start at random; on "valid" and "test" each runs through the whole period.
    Statistics are those that the run has saved, or else are fitted on the training period.

    Args:
        bars: data to use instead of the config's.
        transforms: appended to the config's.
    """
    check_split(split)
    if not isinstance(cfg, str | os.PathLike):
        return config_env(Config.within(cfg), split, bars, transforms)
    saved, config = SavedPolicy.open(Path(cfg)), saved_config(cfg)
    passed = (*cfg.transforms, *transforms) if isinstance(cfg, Run) else transforms
    pipeline = restored_transforms(saved, config, passed)
    if is_gym(config):
        return gym_env(config, pipeline)
    panel = match_assets(make_bars(config, bars), saved)
    if split == "test":
        row = first_test_row(config, panel, saved.market["test_start"])
        period = Period("test", row, len(panel), range(row))
    else:
        starts = (saved.market.get(name) for name in ("valid_start", "test_start"))
        period = getattr(periods.split(panel, *starts), split)
    env = market_env(
        config, panel, period, pipeline, None if split == "train" else SequentialEpisodes()
    )
    env.base_env.origin = SimpleNamespace(config=config, bars=panel if bars is None else None)
    return env


def restore_for_test(
    saved: SavedPolicy,
    config: Config,
    bars: Bars | pd.DataFrame | None = None,
    transforms: Sequence[Transform] = (),
    changeable: Kinds = (Overlay,),
) -> tuple[Policy, TransformedEnv]:
    """Restore the policy and its fitted transforms, on an env that starts at its test period."""
    panel = match_assets(make_bars(config, bars), saved)
    row = first_test_row(config, panel, saved.market["test_start"])
    period = Period("test", row, len(panel), range(row))
    return restore_on_period(
        saved, config, panel, period, SequentialEpisodes(), transforms, changeable
    )


def first_test_row(config: Config, bars: Bars, usual: str) -> int:
    """Return the row of `data.test_start` or, if that is unset, of the time `usual`."""
    start = data_options(config).test_start or usual
    with config_prefix("data"):
        row = row_at(bars, start, "test_start")
    if row > len(bars) - 2:
        raise UserError(
            f"The data ends at {bars.label(-1)}, so it has no test period: that starts at "
            f"{start}, after the policy's training and validation bars. Use later data."
        )
    return row


def restore_on_period(
    saved: SavedPolicy,
    config: Config,
    bars: Bars,
    period: Period,
    episodes: Episodes,
    transforms: Sequence[Transform] = (),
    changeable: Kinds = (Overlay,),
) -> tuple[Policy, TransformedEnv]:
    pipeline = restored_transforms(saved, config, transforms, changeable)
    env = market_env(config, bars, period, pipeline, episodes)
    return agent_on(saved, env, transforms), env


def agent_on(saved: SavedPolicy, env: EnvBase, passed: Sequence[Transform] = ()) -> Any:
    """Load the policy or the strategy, ready to act in `env`."""
    if saved.config.strategy:
        return StrategyAgent(load_strategy(saved, passed), trading_env(env), saved.record)
    policy = policy_for(saved, saved.policy(), Specs.of(env))
    for network in policy.networks if saved.speeds else ():
        network.leverage = trading_env(env).account.leverage
    return policy.to(env.device)


def restored_transforms(
    saved: SavedPolicy,
    config: Config,
    passed: Sequence[Transform] = (),
    changeable: Kinds = (Overlay,),
) -> list[Transform]:
    if [type(each).__name__ for each in passed[: len(saved.passed)]] != saved.passed:
        raise UserError(
            f"This run was trained with {', '.join(saved.passed)} passed in Python. Pass the same "
            "again as transforms=[...], or train with +transforms.NAME._target_=... instead."
        )
    before = named_transforms(saved.config)
    for name, transform in (before | named_transforms(config)).items():
        nodes = [(c.transforms or {}).get(name.partition(".")[2]) for c in (saved.config, config)]
        if nodes[0] != nodes[1] and not isinstance(transform, changeable):
            raise UserError(
                f"{name} cannot change for a trained policy: the change would alter its "
                "observations, or have no effect. Change an overlay instead, or train a new policy."
            )
    refuse_edits(saved.code, named_parts(config.env, config.transforms))
    if saved.config.strategy:
        return overlays_of(config, untrained_clones(passed))
    pipeline = make_transforms(config, untrained_clones(passed))
    saved.restore(pipeline)
    return pipeline


def policy_for(saved: SavedPolicy, policy: Policy, specs: Specs) -> Policy:
    """Return the policy for an env with `specs`, refusing specs that do not match its training."""
    trained = saved.specs

    def shapes(of: Specs) -> dict[Key, Shape]:
        free = policy.is_asset_agnostic
        return {key: shape[free and of.per_asset(key) :] for key, shape in of.observations.items()}

    before, now = shapes(trained), shapes(specs)
    for key in {**before, **now}:
        if before.get(key) != now.get(key):
            raise UserError(
                f"The policy was trained with the observation {key!r} as "
                f"{before.get(key, 'absent')}, but here it is {now.get(key, 'absent')}. Keep the "
                "observations as they were, or train a new policy."
            )
    if specs.assets == trained.assets and specs.action_shape != trained.action_shape:
        raise UserError(
            f"The policy's action has shape {list(trained.action_shape)}, but this env's has "
            f"{list(specs.action_shape)}. Leave the action scheme as it was."
        )
    if specs.choices != trained.choices:
        raise UserError(
            f"The policy picks among {trained.choices or 'continuous'} actions, but this env has "
            f"{specs.choices or 'continuous ones'}. Leave the action scheme as it was."
        )
    if specs.low and (min(specs.low) < min(trained.low) or max(specs.high) > max(trained.high)):
        raise UserError(
            f"The policy's actions run from {min(trained.low):g} to {max(trained.high):g}, so it "
            "would not use wider limits. Leave env.short and the limits as they were."
        )
    if specs.assets == trained.assets:
        return policy  # it keeps its trained bounds, so its actions keep their scale
    return saved.policy(specs.seeing({key: specs.observations[key] for key in before}))


def match_assets(bars: Bars, saved: SavedPolicy) -> Bars:
    """Align the bars to the policy's assets and their order, and check the bar size."""
    size = pd.Timedelta(seconds=saved.market["bar_seconds"])
    if bars.bar_size != size and len(bars) > 2:
        raise UserError(
            f"The policy was trained on bars of {size}, but these are of {bars.bar_size}. "
            "Use data with the same bar size."
        )
    known = saved.market["assets"]
    if len(known) == len(bars.assets) == 1:
        return bars
    if set(bars.assets) - set(known) and (
        saved.config.strategy or saved.policy().is_asset_agnostic
    ):
        return bars
    if not set(known) & set(bars.assets):
        raise UserError(
            f"The data has none of the policy's assets ({', '.join(known[:8])}). Use data with "
            "those assets, or train policy=eiie or policy=attention, which can trade new assets."
        )
    return limit_assets(bars, known, "The policy")


def limit_assets(bars: Bars, known: Sequence[str], whose: str) -> Bars:
    if len(known) == len(bars.assets) == 1:  # a file's one asset is named after the file
        return bars.replace(
            assets=known, calendars=dict(zip(known, bars.calendars.values(), strict=False))
        )
    if lacking := [asset for asset in known if asset not in bars.assets]:
        log.warning(f"The data lacks {', '.join(lacking)}, which cannot be traded.")
    if extra := [asset for asset in bars.assets if asset not in known]:
        log.warning(f"{whose} does not know {', '.join(extra)}, which are left out.")
    return bars.with_assets(known)
