"""Noticing copies of an env that would all play the same episodes."""

import logging
import traceback
from functools import cache

log = logging.getLogger(__name__)
_COPIERS = ("torchrl.envs.batched_envs", "torchrl.envs.async_envs", "torchrl.collectors._runner")


def warn_if_copied(seed: int) -> None:
    """Call this at the first reset of an env that still has the seed that it was made with."""
    if any(frame.f_globals.get("__name__") in _COPIERS for frame, _ in traceback.walk_stack(None)):
        _warn(seed)


@cache
def _warn(seed: int) -> None:
    log.warning(
        f"This env has seed={seed}, and copies of it with the same seed play identical episodes. "
        "Call set_seed on the batch or the collector. Or raise env.num_envs instead, which is "
        "faster too."
    )
