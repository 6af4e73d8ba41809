"""The settings that callbacks change. Those take effect in training alone, or are refused."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torchrl.envs import EnvBase

from trl_trading.envs import AccountConfig, TradingEnv
from trl_trading.envs.transformed import pipeline, unwrap
from trl_trading.errors import UserError
from trl_trading.transforms import MarketFeature

_ACCOUNT = ("stated_account", "_account", "market", "ledger", "_holdings")  # which `account` sets
_FIXED = ("scheme", "rules", "episodes", "period", "bars", "num_envs", "decide_every")
_MAX_VALUES = 1000  # of a tensor that counts as a setting
_MISSING = object()


class Changes:
    """Notices what callbacks change in an env and its transforms, and can undo that.

    Args:
        reaches_env: false if other processes step copies of the env.
    """

    def __init__(self, env: EnvBase, reaches_env: bool) -> None:
        self._env, self._base, self._reaches_env = env, unwrap(env), reaches_env
        self._originals: dict[tuple[int, str], tuple[dict[str, Any], Any]] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        scheme = [self._base.scheme] if isinstance(self._base, TradingEnv) else []
        parts = [*dict.fromkeys([self._env, self._base, *pipeline(self._env)]), *scheme]
        homes = [(p, home) for p in parts for home in (vars(p), vars(p).get("_buffers", {}))]
        before = [_settings(home) for _, home in homes]
        yield
        for (part, home), was in zip(homes, before, strict=True):
            for name, value in _settings(home).items():
                if not _is_same(value, old := was.get(name, _MISSING)):
                    self._check(part, name, is_new=old is _MISSING)
                    if old is not _MISSING:
                        self._originals.setdefault((id(home), name), (home, old))

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Give the env its own settings within the context."""
        changed = [(home, name, home[name]) for (_, name), (home, _) in self._originals.items()]
        self.undo()
        try:
            yield
        finally:
            for home, name, value in changed:
                home[name] = value

    def undo(self) -> None:
        for (_, name), (home, value) in self._originals.items():
            home[name] = value

    def _check(self, part: Any, name: str, is_new: bool) -> None:
        base, said = self._base, f"A callback has changed {type(part).__name__}.{name}"
        is_market = isinstance(base, TradingEnv)
        is_cost = is_new and name in ("account", *(each.name for each in fields(AccountConfig)))
        if is_market and is_cost and part in (self._env, base):
            raise UserError(
                f"{said}, which has no effect. Write base = trainer.env.base_env, and then "
                "base.account = dataclasses.replace(base.account, fee=0.002)."
            )
        is_built_in = is_market and (part is base.scheme or (part is base and name in _FIXED))
        is_lost = part is self._env and part is not base and not hasattr(type(part), name)
        if is_lost and name in vars(base):
            raise UserError(f"{said}, which has no effect. Set it on trainer.env.base_env.")
        if is_built_in or (isinstance(part, MarketFeature) and not is_new):
            raise UserError(f"{said}, which is fixed once the env is made. Leave it as it is.")
        if not (self._reaches_env or is_new):
            raise UserError(f"{said}, which the workers would not see. Use collector=single.")


def _settings(home: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes that may be settings. A small tensor may be changed in place."""
    found = {}
    for name, value in home.items():
        if isinstance(value, Tensor):
            if not is_lazy(value) and value.numel() <= _MAX_VALUES:
                found[name] = value.detach().clone()
        elif name in (*_ACCOUNT, *_FIXED, "account") or (
            isinstance(value, int | float | str)
            and name not in ("training", "has_traded")
            and name[0] != "_"
        ):
            found[name] = value
    return found


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.shape == other.shape and bool(((one == other) | (one != one)).all())
    return one is other or (isinstance(one, int | float | str) and one == other)
