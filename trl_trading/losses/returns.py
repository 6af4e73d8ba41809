"""Transitions that span several steps."""

import torch
from tensordict import TensorDictBase

from trl_trading import keys


def n_step(steps: TensorDictBase, n: int, gamma: float) -> TensorDictBase:
    """Make each of `[accounts, time]` steps reach up to `n` ahead, with the discounted reward.

    A transition stops short at the end of its episode, or of the batch. Its "next" is that of its
    last step, `terminated` included, which TorchRL's `MultiStep` leaves in place.
    """
    if n == 1:
        return steps
    after = steps.get("next")
    reward, done = after.get(keys.REWARD)[..., 0], after.get(keys.DONE)[..., 0]
    accounts, length = done.shape
    first = torch.arange(length, device=done.device).expand_as(done)
    last, total = first, reward
    for ahead in range(1, n):
        goes_on = ~done.gather(1, last) & (last < length - 1)
        last = last + goes_on
        total = total + gamma**ahead * reward.gather(1, last) * goes_on
    rows = torch.arange(accounts, device=done.device).unsqueeze(1)
    reached = after[rows, last].set(keys.REWARD, total.unsqueeze(-1))
    return steps.copy().set("next", reached).set(keys.STEPS, (last - first + 1).unsqueeze(-1))
