"""Checks that name the part at fault: transforms that cannot run, and NaN or infinity."""

import traceback
from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from torchrl.envs import (
    Compose,
    EnvBase,
    FrameSkipTransform,
    InitTracker,
    Transform,
    TransformedEnv,
)

from trl_trading import keys
from trl_trading.envs.trading import TradingEnv
from trl_trading.envs.transformed import (
    TransformedTradingEnv,
    independent_clone,
    unwrap,
    with_base_env,
)
from trl_trading.errors import UserError
from trl_trading.utils.parts import is_pure

_FROM_POLICY = (
    keys.ACTION,
    keys.DRAW,
    keys.LOG_PROB,
    keys.ACTION_VALUE,
    keys.RNN_STATE,
    keys.NOISE,
)


def validate_transforms(env: TradingEnv, transforms: Sequence[Transform]) -> None:
    """Raise a `UserError` that names the first transform that cannot run on `env`."""
    for count, transform in enumerate(transforms, 1):
        if is_pure(transform):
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
        if env.episodes.min_bars < 2:  # there may be no bar to try a step on
            continue
        try:
            with torch.random.fork_rng([]), torch.no_grad():
                _try_steps(env, [independent_clone(each) for each in transforms[:count]], name)
        except UserError:
            raise
        except Exception as error:
            raise failure_of(transform, error) from error


def failure_of(part: object, error: Exception) -> UserError:
    """Describe an error in a user's part, with the user's own line."""
    frames = [
        f", at {frame.f_code.co_filename}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__") == type(part).__module__
    ]
    reason = (str(error).strip().splitlines() or [""])[0][:300].rstrip(".")
    return UserError(
        f"{type(part).__name__} fails on this env with {type(error).__name__}: {reason}"
        f"{frames[-1] if frames else ''}. Check it, and its options."
    )


def _try_steps(base: TradingEnv, transforms: list[Transform], name: str) -> None:
    training = TransformedTradingEnv(base.replace(num_envs=3), Compose(*transforms).to(base.device))
    _ = training.observation_spec  # some transforms know their keys only now
    last, books = transforms[-1], {*keys.LEDGER, keys.IS_INIT}
    taken = [key for key in last.out_keys or () if key in books]
    if taken and not isinstance(last, InitTracker):  # InitTracker writes what the env already does
        raise UserError(
            f"{name} would overwrite {taken[0]!r}, which rewards are computed from and the "
            "policy does not see. Give it other in_keys or out_keys."
        )
    _check_step(training, name)
    _check_step(with_base_env(training, base.replace(num_envs=2)), name)


def _check_step(env: TransformedEnv, name: str) -> None:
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


def check_finite(steps: TensorDictBase, env: EnvBase) -> None:
    """Raise if `[accounts, time]` steps hold a NaN or an infinity, and name the earliest."""
    values = {k: v for k, v in steps.items(True, True) if v.is_floating_point()}
    if torch.stack([value.sum().double() for value in values.values()]).isfinite().all():
        return
    found = []
    for key, value in values.items():
        if len(places := (~value.isfinite()).transpose(0, 1).nonzero()):
            after = isinstance(key, tuple) and key[0] == "next"
            name = key[1] if after and len(key) == 2 else key
            # Within a step, observations come first, then the action, then the account.
            stage = (
                (2 if name in (keys.CASH, keys.POSITION) else 3) if after else name in _FROM_POLICY
            )
            time, account, *rest = places[0].tolist()
            found.append(((time, stage, name != keys.ACTION), name, after, account, rest, value))
    if not found:  # it was only a sum that overflowed
        return
    (time, *_), name, after, account, rest, value = min(found, key=lambda each: each[0])
    where = ""
    if isinstance(base := unwrap(env), TradingEnv):
        bars = base.bars
        per_asset = len(rest) > 1 or name in (keys.ACTION, keys.POSITION)
        if rest and value.shape[2] == len(bars.assets) and (per_asset or len(bars.assets) > 1):
            where = f" for {bars.assets[rest[0]]}"
        bar = steps.get(("next", keys.BAR) if after else keys.BAR)[account, time]
        where += f" at {bars.label(int(bar))}"
    remedy = "Lower loss.lr" if name in _FROM_POLICY else "Fix the part that writes it"
    raise UserError(
        f"The entry {name!r} is {value[account, time, *rest].item()}{where}. No weight was "
        f"changed by it. {remedy}."
    )
