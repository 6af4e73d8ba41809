"""Noticing that a user's transform has been edited since a policy was trained with it."""

import hashlib
import inspect
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache

from torchrl.envs import Transform

log = logging.getLogger(__name__)


def digests(transforms: Sequence[Transform]) -> dict[str, str]:
    """By full name, a hash of each class's or function's own text. What it calls is not in it."""
    found = {}
    for kind in map(type, transforms):
        if not kind.__module__.startswith(("trl_trading.", "torchrl.")):
            with suppress(OSError, TypeError):  # typed at a prompt, it has no source
                text = inspect.getsource(vars(kind).get("_function", kind))
                digest = hashlib.sha256(text.encode()).hexdigest()
                found[f"{kind.__module__}.{kind.__qualname__}"] = digest
    return found


def warn_if_edited(trained: Mapping[str, str], transforms: Sequence[Transform]) -> None:
    for name, digest in digests(transforms).items():
        if trained.get(name, digest) != digest:
            _warn(name, digest)


@cache  # a walk-forward loads a policy for each fold
def _warn(name: str, digest: str) -> None:
    log.warning(
        f"{name} has been edited since the policy was trained. If its values differ, the policy "
        "misreads them, and they have not been audited for look-ahead. Restore it, or train again."
    )
