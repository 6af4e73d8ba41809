"""Algorithms: a TorchRL loss module, the heads it needs, and how it steps."""

from trl_trading.losses.dqn import DQN, DQfD
from trl_trading.losses.learner import Learner, Recipe
from trl_trading.losses.off_policy import DDPG, NAF, SAC, TD3, OffPolicy, Replayer
from trl_trading.losses.offline import BC, IQL, Offline
from trl_trading.losses.on_policy import A2C, PPO, OnPolicy, Reinforce
from trl_trading.losses.pathwise import Pathwise
from trl_trading.losses.teachers import Teacher
from trl_trading.losses.terms import (
    FeatureControl,
    Imitation,
    RewardPrediction,
    Student,
    Term,
    TermLoss,
    ValueReplay,
)
from trl_trading.losses.trpo import TRPO

__all__ = [
    "A2C",
    "BC",
    "DDPG",
    "DQN",
    "IQL",
    "NAF",
    "PPO",
    "SAC",
    "TD3",
    "TRPO",
    "DQfD",
    "FeatureControl",
    "Imitation",
    "Learner",
    "OffPolicy",
    "Offline",
    "OnPolicy",
    "Pathwise",
    "Recipe",
    "Reinforce",
    "Replayer",
    "RewardPrediction",
    "Student",
    "Teacher",
    "Term",
    "TermLoss",
    "ValueReplay",
]
