"""A transform that remembers, and a scheme whose action has an entry for cash."""

import torch
from torchrl.data import Bounded

import trl_trading as tt
from trl_trading.envs import ActionScheme, Orders
from trl_trading.transforms import Observation


class BarsHeld(Observation):
    """For how long each asset has been the largest position, in months."""

    def __init__(self, bars_per_month=21):
        super().__init__("bars_held")
        self.bars_per_month = bars_per_month

    @property
    def shape(self):
        return (len(self.env.bars.assets), 1)

    def prepare(self):
        # A buffer is saved in checkpoints and paper accounts, and copied for each back-test.
        self.register_buffer("bars", torch.zeros(self.env.num_envs, *self.shape))

    def observe(self, tensordict):
        weights = self.env.state.weights
        leads = (weights == weights.amax(-1, keepdim=True)) & ~tensordict["is_init"]
        resets = tensordict["is_init"].any()  # then the other accounts have not moved on
        counted = self.bars if resets else (self.bars + 1) * leads[..., None]
        self.bars = counted * ~tensordict["is_init"][..., None]
        return self.bars / self.bars_per_month


class Softmax(ActionScheme):
    """The action is a score for cash and for each asset, and their softmax is the portfolio."""

    differentiable = True

    def __init__(self, sharpness=3.0):
        self.sharpness = sharpness

    def prepare(self, market, account):
        return Bounded(-1.0, 1.0, (1 + len(market.bars.assets),))

    def orders(self, action, state):
        weights = (self.sharpness * action.double()).softmax(-1)
        return Orders(state.orders_for(weights[:, 1:]))


if __name__ == "__main__":
    config = tt.compose(
        "env._target_=stateful_parts.Softmax",
        "+env.sharpness=2",
        "+transforms.held._target_=stateful_parts.BarsHeld",
        "frames=20000",
        "out=runs/stateful",
    )
    run = tt.train(config)
    account = tt.paper(run, "runs/stateful.db", f"start={tt.load_result(run).equity.index[0]}")
    print(account.result, account.orders, sep="\n")
