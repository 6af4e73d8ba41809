"""A user's own batched TorchRL env, as a config names it."""

from dataclasses import dataclass, field
from inspect import signature
from typing import Any

import torch
from torchrl.data import Categorical, OneHot
from torchrl.envs import EnvBase

from trl_trading import keys
from trl_trading.errors import OptionError, UserError
from trl_trading.utils.options import suggest


@dataclass(frozen=True)
class Custom:
    """Makes the env `kind`, with its `options` and those of `offered` that it takes by name."""

    kind: type[EnvBase]
    options: dict[str, Any]
    num_envs: int | None = None
    offered: dict[str, Any] = field(default_factory=dict)

    def takes(self, name: str) -> bool:
        return name in signature(self.kind.__init__).parameters

    def make(self, seed: int, device: torch.device | str = "cpu") -> EnvBase:
        name, constructor = self.kind.__name__, signature(self.kind.__init__)
        offered = self.offered | {"seed": seed, "device": device}
        arguments = {key: v for key, v in offered.items() if self.takes(key)} | self.options
        if self.num_envs is not None or self.takes("num_envs"):
            default = constructor.parameters["num_envs"].default if self.takes("num_envs") else None
            arguments["num_envs"] = self.num_envs or (default if isinstance(default, int) else 64)
        try:
            constructor.bind(None, **arguments)
        except TypeError as error:
            if unknown := [
                key for key in arguments if f"unexpected keyword argument {key!r}" in str(error)
            ]:
                known = [key for key in constructor.parameters if key != "self"]
                raise OptionError(
                    unknown[0], f" is not an option of {name}. {suggest(unknown[0], known)}"
                ) from None
            raise UserError(f"{name} is {error}. Add it with +env.NAME=VALUE.") from None
        env = self.kind(**arguments)
        if len(env.batch_size) != 1:
            raise UserError(
                f"{name} has the batch size {list(env.batch_size)}, and should have one axis. Give "
                "it batch_size=[num_envs], or name a subclass of SerialEnv that holds its copies."
            )
        unread = {keys.IS_INIT, keys.BAR, keys.ASSET, *getattr(env, "hidden_keys", ())}
        for key, spec in env.observation_spec.items(True, True):
            is_choice = isinstance(spec, Categorical | OneHot) and not spec.dtype.is_floating_point
            if is_choice and key not in {*unread, *keys.LEDGER}:
                raise UserError(
                    f"{name}'s observation {key!r} is discrete, and networks read only floats. "
                    "Give it as a one-hot vector of floats, or list it in the env's `hidden_keys`."
                )
        env = env if torch.device(device).type == "cpu" else env.to(device)
        vars(env)["settings"] = self
        env.set_seed(seed)
        return env
