"""Stable-Baselines3's PPO learns the planted market, and gets our back-test and verdict."""

import gymnasium
import torch
from stable_baselines3 import PPO

import trl_trading as tt
import trl_trading.gym

# The agent sees the signal and its account.
MARKET = ["data=planted", "env.short=true", "transforms.window=null", "transforms.indicators=null"]

torch.set_num_threads(1)
env = gymnasium.make("trl_trading/Trading-v0", overrides=MARKET)
model = PPO("MlpPolicy", env, gamma=0.9, seed=0, device="cpu").learn(30_000)

result = trl_trading.gym.backtest(lambda seen: model.predict(seen, deterministic=True)[0], *MARKET)
print(result.metrics[["sharpe", "turnover"]])
print(tt.verdict(result))
