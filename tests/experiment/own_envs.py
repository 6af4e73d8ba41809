"""Envs, transforms and sources as a user would write them."""

import torch
from tensordict import TensorDict
from torch import nn
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase, Transform

from trl_trading import keys
from trl_trading.envs import TradingEnv
from trl_trading.tasks import GenericTask
from trl_trading.transforms import Observation, Penalty, market_feature


class Rent(TradingEnv):
    """Takes money after the base class's step, and shows how much it has taken."""

    def __init__(self, *args, rent=10.0, **kwargs):
        super().__init__(*args, **kwargs)
        self.rent = rent
        self.observation_spec["paid"] = Unbounded((self.num_envs, 1))

    def _reset(self, tensordict=None, **kwargs):
        return super()._reset(tensordict, **kwargs).set("paid", torch.zeros(self.num_envs, 1))

    def _step(self, tensordict):
        after, state = super()._step(tensordict), self.state
        self.adopt(state._replace(cash=state.cash - self.rent, equity=state.equity - self.rent))
        after.update({keys.CASH: self.state.cash, keys.EQUITY: self.state.equity})
        return after.set("paid", torch.ones(self.num_envs, 1))


class Peeking(TradingEnv):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.observation_spec["ahead"] = Unbounded((self.num_envs, 1))

    def observe(self, entries):
        ahead = self.bars["close"].pct_change().shift(-2).fillna(0).to_numpy()[:, :1]
        seen = torch.tensor(ahead, dtype=torch.float32)[self.state.bar]
        return super().observe(entries | {"ahead": seen})


class Target(EnvBase):
    """The reward is minus the squared distance of the action from a random target."""

    def __init__(self, num_envs=16, steps=3, seed=0):
        super().__init__(batch_size=[num_envs])
        self.steps, self.generator = steps, torch.Generator().manual_seed(seed)
        self.time = torch.zeros(num_envs, 1)
        self.observation_spec = Composite(target=Unbounded((num_envs, 1)), shape=[num_envs])
        self.action_spec = Bounded(-1, 1, (num_envs, 1))
        self.reward_spec = Unbounded((num_envs, 1))

    def drawn(self):
        target = torch.rand(*self.batch_size, 1, generator=self.generator) - 0.5
        return TensorDict({"target": target}, self.batch_size)

    def _reset(self, tensordict=None):
        self.time = 0 * self.time
        return self.drawn()

    def _step(self, step):
        self.time = self.time + 1
        reward = -(step["action"] - step["target"]).square()
        return self.drawn().update({"reward": reward, "done": self.time >= self.steps})

    def _set_seed(self, seed):
        pass  # a common stub, so that only the constructor's seed counts


class TargetTask(GenericTask):
    def baselines(self, env):
        return {"off": lambda step: step.set("action", step["target"] + 0.5)}

    def metrics(self, steps):
        return {"length": steps["mask"].sum(1).float().mean()}


class Modes(Transform):
    seen = set()  # noqa: RUF012

    def _call(self, step):
        Modes.seen.add((self.parent.base_env.period.name, self.training))
        return step


class Learnt(Observation):
    shape = (2,)

    def __init__(self):
        super().__init__("learnt")
        self.layer = nn.Linear(1, 2)

    def observe(self, tensordict):
        return self.layer(self.env.state.weights[:, :1].float())


class Constant(Penalty):
    def penalty(self, before, after):
        return torch.ones_like(after["reward"])


@market_feature
def mistyped(bars):
    return bars["close"].pct_chnage()


class Capped(TradingEnv):
    def _step(self, tensordict):
        return super()._step(tensordict.clone().set("action", tensordict["action"].clamp_max(0.1)))


class Counted(Target):
    def __init__(self):
        super().__init__()
        self.observation_spec["state"] = Categorical(2, (16,))
