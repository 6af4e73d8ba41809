"""Finding where a NaN or an infinity first appears."""

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from trl_trading import keys
from trl_trading.envs.trading import TradingEnv
from trl_trading.envs.wrapping import unwrap
from trl_trading.errors import UserError

_FROM_POLICY = (keys.ACTION, keys.DRAW, keys.LOG_PROB, keys.ACTION_VALUE, keys.MEMORY, keys.NOISE)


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
    remedy = "Lower loss.lr" if name in _FROM_POLICY else "Fix the transform that writes it"
    raise UserError(
        f"The entry {name!r} is {value[account, time, *rest].item()}{where}. No weight was "
        f"changed by it. {remedy}."
    )
