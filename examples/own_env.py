"""A subclass of the env with a cost of its own, and two ways to augment the training data.

Run this file to use them from a script. From this folder, the command line finds them too:

    trl-trading train env._target_=own_env.Taxed +env.tax=0.005 loss=pathwise
    trl-trading train +transforms.noise._target_=own_env.FeatureNoise
"""

import torch
from torchrl.envs import Transform

import trl_trading as tt
from trl_trading.envs import TradingEnv


class Taxed(TradingEnv):
    """Pays a stamp duty on purchases. The baselines pay it too, and `pathwise` has its gradient."""

    def __init__(self, *args, tax=0.005, **kwargs):
        super().__init__(*args, **kwargs)
        self.tax = tax

    def extra_cost(self, before, after):
        bought = (after.position - before.position).clamp_min(0) * after.price
        return self.tax * bought.sum(-1, keepdim=True)


class FeatureNoise(Transform):
    """Adds noise to the features in training."""

    def __init__(self, scale=0.1, keys=("returns", "indicators")):
        super().__init__(in_keys=list(keys), out_keys=list(keys))
        self.scale = scale

    def _apply_transform(self, value):
        return value + self.scale * torch.randn_like(value) if self.training else value

    def _reset(self, tensordict, fresh):
        return self._call(fresh)


class AssetSubset(Transform):
    """Lets each training episode hold a random `share` of the assets."""

    def __init__(self, share=0.7):
        super().__init__()
        self.share, self.chosen = share, None

    def _reset(self, tensordict, fresh):
        drawn = torch.rand(fresh["tradable"].shape, device=fresh.device) < self.share
        is_new = fresh["is_init"]
        self.chosen = drawn if is_new.all() else drawn.where(is_new, self.chosen)
        return self._call(fresh)

    def _call(self, step):
        return step.set("tradable", step["tradable"] & self.chosen) if self.training else step

    def _inv_call(self, step):
        return step.set("action", step["action"] * self.chosen) if self.training else step


if __name__ == "__main__":
    config = tt.compose("env._target_=own_env.Taxed", "+env.tax=0.002", "frames=20000")
    run = tt.train(config, transforms=[FeatureNoise(), AssetSubset()])
    print(tt.backtest(run, "env.tax=0.01").metrics.round(3))
