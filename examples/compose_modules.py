"""Train, back-test and save from plain objects, without a config."""

from functools import partial

import torch
from torchrl.envs import Compose, TransformedEnv

import trl_trading as tt
from trl_trading.data import load_bars, split
from trl_trading.envs import AccountConfig, TradingEnv, Weights
from trl_trading.evaluation import Validation, evaluate
from trl_trading.losses import PPO
from trl_trading.policies import MLP
from trl_trading.training import Trainer
from trl_trading.transforms import AccountState, LogReturn, Normalize, ReturnWindow

torch.manual_seed(0)
bars = load_bars()  # the bundled sample; give a path or a DataFrame for your own
periods = split(bars)

accounts = TradingEnv(
    bars,
    periods.train,
    scheme=Weights(max_weight=0.5),
    account=AccountConfig(fee=0.0005),
    num_envs=128,
)
env = TransformedEnv(accounts, Compose(ReturnWindow(10), AccountState(), Normalize(), LogReturn()))

learner = PPO(lr=3e-4).learner(env, partial(MLP, hidden=[32, 32]))
trainer = Trainer(learner, env, frames=20_000, validate=Validation(env, periods.valid))
policy = trainer.run()

print(evaluate(policy, env, periods.test).metrics.round(3))

run = tt.save_run(policy, env, "runs/composed", curve=trainer.curve)
print(tt.orders(run))
