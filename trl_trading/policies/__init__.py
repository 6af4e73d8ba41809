"""Encoders and heads, built from an env's specs."""

from trl_trading.policies.encoders import EIIE, MLP, Attention, Conv, Encoder, SharedMLP
from trl_trading.policies.heads import (
    ActionValues,
    DeterministicActor,
    QValue,
    StochasticActor,
    TanhNormalActor,
    Value,
)
from trl_trading.policies.policy import Networks, Policy
from trl_trading.policies.recurrent import GRU, LSTM
from trl_trading.policies.specs import Specs

__all__ = [
    "EIIE",
    "GRU",
    "LSTM",
    "MLP",
    "ActionValues",
    "Attention",
    "Conv",
    "DeterministicActor",
    "Encoder",
    "Networks",
    "Policy",
    "QValue",
    "SharedMLP",
    "Specs",
    "StochasticActor",
    "TanhNormalActor",
    "Value",
]
