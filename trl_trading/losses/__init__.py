"""Algorithms: a TorchRL loss module, the heads it needs, and how it steps."""

from trl_trading.losses.auxiliary import (
    FeatureControl,
    Imitation,
    RewardPrediction,
    Student,
    ValueReplay,
)
from trl_trading.losses.base import Algorithm, AuxiliaryLoss, AuxiliaryLossModule, Learner, Teacher
from trl_trading.losses.dqn import DQN, DQfD
from trl_trading.losses.off_policy import DDPG, NAF, TD3, OffPolicy, OffPolicyLearner
from trl_trading.losses.offline import BC, IQL, Offline
from trl_trading.losses.on_policy import A2C, PPO, OnPolicy, Reinforce
from trl_trading.losses.pathwise import Pathwise
from trl_trading.losses.sac import SAC
from trl_trading.losses.torchrl import from_torchrl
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
    "Algorithm",
    "AuxiliaryLoss",
    "AuxiliaryLossModule",
    "DQfD",
    "FeatureControl",
    "Imitation",
    "Learner",
    "OffPolicy",
    "OffPolicyLearner",
    "Offline",
    "OnPolicy",
    "Pathwise",
    "Reinforce",
    "RewardPrediction",
    "Student",
    "Teacher",
    "ValueReplay",
    "from_torchrl",
]
