"""Estimates of the memory that training takes, made before any of it is allocated."""

from collections.abc import Collection, Sequence

from torchrl.envs import EnvBase

from trl_trading import keys
from trl_trading.limits import require_memory
from trl_trading.losses import Learner
from trl_trading.transforms import MarketFeature


def check_batch(env: EnvBase, frames: int, remedy: str) -> None:
    """A frame has two observations, and is copied once as the batch is stacked."""
    require_memory(frames * 3 * _step_bytes(env), f"A batch of {frames:,} frames", remedy)


def check_update(learner: Learner, frames: int) -> None:
    """Each layer keeps its output for the backward pass, which has as many gradients."""
    units = sum(len(weight) for weight in learner.policy.parameters() if weight.ndim > 1)
    what = f"An update of {units:,} units on {frames:,} frames"
    require_memory(frames * units * 8, what, "Lower policy.hidden, or the size of a batch.")


def check_buffer(env: EnvBase, gathered: Sequence[MarketFeature], frames: int, key: str) -> None:
    """A replay buffer stores neither the ledger's entries nor the features that are `gathered`."""
    unstored = {keys.CASH, keys.EQUITY, keys.POSITION, *(each.name for each in gathered)}
    require_memory(frames * 2 * _step_bytes(env, unstored), f"{key}={frames}", "Lower it.")


def _step_bytes(env: EnvBase, without: Collection[str] = ()) -> float:
    """Of one account's observation."""
    specs = (spec for key, spec in env.observation_spec.items(True, True) if key not in without)
    total = sum(spec.shape.numel() * spec.dtype.itemsize for spec in specs if spec.dtype)
    return float(total / env.batch_size.numel())
