"""Noticing that a user's own part has been edited since a policy was trained with it."""

import hashlib
import inspect
import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache

log = logging.getLogger(__name__)


def digests(classes: Iterable[type]) -> dict[str, str]:
    """By full name, a hash of each class's or function's own text. What it calls is not in it."""
    found = {}
    for kind in classes:
        if not kind.__module__.startswith(("trl_trading.", "torchrl.")):
            with suppress(OSError, TypeError):  # typed at a prompt, it has no source
                text = inspect.getsource(vars(kind).get("_function", kind))
                digest = hashlib.sha256(text.encode()).hexdigest()
                found[f"{kind.__module__}.{kind.__qualname__}"] = digest
    return found


def edits(trained: Mapping[str, str], classes: Iterable[type]) -> list[str]:
    """A warning for each class whose digest is no longer the one in `trained`."""
    return [
        f"{name} has been edited since the policy was trained. If its values differ, the policy "
        "misreads them. Restore it, or train again."
        for name, digest in digests(classes).items()
        if trained.get(name, digest) != digest
    ]


def warn_if_edited(trained: Mapping[str, str], classes: Iterable[type]) -> None:
    for kind in classes:
        for warning in edits(trained, [kind]):
            _warn(warning, kind)


@cache  # a walk-forward loads a policy for each fold
def _warn(warning: str, kind: type) -> None:
    log.warning(warning)
