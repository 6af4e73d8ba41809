"""Algorithms: a TorchRL loss module, the heads it needs, and how it steps."""

from trl_trading.losses.learner import Learner, Recipe
from trl_trading.losses.on_policy import A2C, PPO, OnPolicy, Reinforce

__all__ = ["A2C", "PPO", "Learner", "OnPolicy", "Recipe", "Reinforce"]
