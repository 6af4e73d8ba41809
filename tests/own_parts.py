"""Parts as users write them, most of them with state."""

import threading
from collections import defaultdict, deque
from dataclasses import dataclass

import torch
from tensordict import TensorDict
from torch import nn
from torchrl.objectives import LossModule

from trl_trading.envs import Weights
from trl_trading.losses import OnPolicy, Pathwise
from trl_trading.policies import MLP, Encoder
from trl_trading.transforms import Observation, Overlay, Penalty, market_feature


class _Mean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("value", torch.zeros(()))
        self.lock = threading.Lock()  # which cannot be copied


class RunningMean(Observation):
    """Its statistic is a buffer of a submodule."""

    shape = (1,)

    def __init__(self):
        super().__init__("running")
        self.mean = _Mean()

    def observe(self, tensordict):
        self.mean.value.lerp_(self.env.state.weights.detach().mean().float(), 0.05)
        return self.mean.value.expand(len(tensordict), 1).clone()


class LateMean(RunningMean):
    """It makes that submodule only once it is on an env."""

    def __init__(self):
        Observation.__init__(self, "running")

    def prepare(self):
        self.mean = _Mean()


class PerAccount(Observation):
    shape = (1,)

    def __init__(self):
        super().__init__("smoothed")

    def prepare(self):
        self.register_buffer("level", torch.zeros(self.env.num_envs, 1))

    def observe(self, tensordict):
        self.level.lerp_(self.env.state.weights.sum(-1, keepdim=True).float(), 0.5)
        return self.level.clone()


class Unloadable(Observation):
    shape = (1,)

    def __init__(self):
        super().__init__("odd")

    def observe(self, tensordict):
        return torch.zeros(len(tensordict), 1)

    def get_extra_state(self):
        return deque()

    def set_extra_state(self, state):
        pass


class EverySecond(Overlay):
    """It counts in a plain attribute."""

    count = 0

    def adjust(self, orders, state):
        self.count += 1
        return orders._replace(quantity=orders.quantity * (self.count % 2))


class EverySecondByKey(Overlay):
    def __init__(self):
        super().__init__()
        self.counts = defaultdict(int)

    def adjust(self, orders, state):
        self.counts["all"] += 1
        return orders._replace(quantity=orders.quantity * (self.counts["all"] % 2))


class EverySecondByBuffer(Overlay):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def adjust(self, orders, state):
        self.count += 1
        return orders._replace(quantity=orders.quantity * (self.count % 2))


@dataclass
class Averaged(Weights):
    """A scheme that trades to the mean of the last three actions."""

    def __post_init__(self):
        self.recent = deque(maxlen=3)

    def orders(self, action, state):
        self.recent.append(action)
        return super().orders(torch.stack(list(self.recent)).mean(0), state)


class EndsOnALoss(Penalty):
    def penalty(self, before, after):
        after["terminated"] = after["terminated"] | (after["equity"] < before["equity"])
        return torch.zeros_like(after["equity"])


class WithDropout(MLP):
    def __init__(self, specs, hidden, activation):
        super().__init__(specs, hidden, activation)
        self.dropout = nn.Dropout(0.5)

    def forward(self, tensordict):
        return self.dropout(super().forward(tensordict))


class WithoutInlet(Encoder):
    width = 4

    def __init__(self, specs):
        super().__init__(specs)
        self.first = nn.Linear(self.size(), self.width)

    def forward(self, tensordict):
        return self.first(self.flat(tensordict))


class _Gradient(LossModule):
    def __init__(self, actor, critic, reduce):
        super().__init__()
        self.actor, self.critic, self.reduce = actor, critic, reduce

    def forward(self, batch):
        log_prob = self.actor.get_dist(batch).log_prob(batch["draw"])
        error = self.critic(batch)["state_value"] - batch["value_target"]
        actor = self.reduce(-log_prob * batch["advantage"].squeeze(-1))
        return TensorDict(loss_actor=actor, loss_critic=error.square().mean())


@dataclass(frozen=True, kw_only=True)
class PolicyGradient(OnPolicy):
    """`reduce` is applied to the actor's loss for each sample."""

    reduce: object = torch.mean

    def objective(self, actor, critic):
        return _Gradient(actor, critic, self.reduce)


class OwnPathwise(Pathwise):
    pass


LAG = 0


@market_feature
def moves(bars):
    return bars["close"].pct_change().shift(LAG)
