"""Trying transforms from elsewhere before a run depends on them."""

from collections.abc import Sequence

import torch
from torchrl.envs import Compose, FrameSkipTransform, InitTracker, Transform, TransformedEnv

from trl_trading import keys
from trl_trading.envs.lean import LeanEnv
from trl_trading.envs.trading import TradingEnv
from trl_trading.envs.wrapping import independent, is_shipped, rewrap
from trl_trading.errors import UserError


def check_transforms(env: TradingEnv, transforms: Sequence[Transform]) -> None:
    """Raise a `UserError` that names the first transform that cannot run on `env`."""
    for count, transform in enumerate(transforms, 1):
        if is_shipped(transform):
            continue
        name = type(transform).__name__
        if isinstance(transform, FrameSkipTransform):
            raise UserError(
                f"{name} would step the accounts past the end of their bars. Drop it, and set "
                f"env.decide_every={transform.frame_skip}."
            )
        if getattr(transform, "reduce_batch_dims", True) is False:
            raise UserError(
                f"{name} would keep statistics per account, which no back-test could use. "
                "Give it reduce_batch_dims=true."
            )
        if env.episodes.fewest_bars < 2:  # there may be no bar to try a step on
            continue
        try:
            with torch.random.fork_rng([]), torch.no_grad():
                _try(env, [independent(each) for each in transforms[:count]], name)
        except UserError:
            raise
        except Exception as error:
            reason = (str(error).strip().splitlines() or [""])[0][:300]
            raise UserError(
                f"{name} fails on this env with {type(error).__name__}: {reason} Check its "
                "options; in Python, the traceback is this error's cause."
            ) from error


def _try(base: TradingEnv, transforms: list[Transform], name: str) -> None:
    training = LeanEnv(base.replace(num_envs=3), Compose(*transforms).to(base.device))
    _ = training.observation_spec  # some transforms know their keys only now
    last, books = transforms[-1], set(base.observation_spec.keys())
    taken = [key for key in last.out_keys or () if key in books]
    if taken and not isinstance(last, InitTracker):  # which writes what the env does
        raise UserError(
            f"{name} would overwrite {taken[0]!r}, which rewards are computed from and the "
            "policy does not see. Give it other in_keys or out_keys."
        )
    _step(training, name)
    _step(rewrap(training, base.replace(num_envs=2)), name)


def _step(env: TransformedEnv, name: str) -> None:
    declared = dict(env.observation_spec.items(True, True))
    first = env.reset()
    after = env.rand_step(first.copy()).get("next")
    for key, spec in declared.items():
        for when, entries, method in ("a reset", first, "_reset"), ("a step", after, "_step"):
            if (value := entries.get(key, None)) is None or value.shape != spec.shape:
                raise UserError(
                    f"{name} declares {key!r} as {list(spec.shape)}, but after {when} it is "
                    f"{'missing' if value is None else list(value.shape)}. Write its `{method}`."
                )
    if (reward := after.get(keys.REWARD)).shape != after.get(keys.DONE).shape:
        raise UserError(
            f"{name} gives a reward of shape {list(reward.shape)} for {len(after)} accounts. "
            "Return one number for each account, as [B, 1]."
        )
    known = {*declared, *env.done_keys, *env.reward_keys}
    if unknown := [key for key in after.keys(True, True) if key not in known]:
        raise UserError(
            f"{name} writes {unknown[0]!r}, which the policy cannot see unless it is in the spec. "
            "Add it in `transform_observation_spec`."
        )
