"""Encoders and heads, built from an env's specs."""

from trl_trading.policies.encoders import EIIE, MLP, Attention, Conv, Encoder
from trl_trading.policies.heads import StochasticActor, Value
from trl_trading.policies.policy import Networks, Policy
from trl_trading.policies.recurrent import GRU, LSTM
from trl_trading.policies.specs import Specs

__all__ = [
    "EIIE",
    "GRU",
    "LSTM",
    "MLP",
    "Attention",
    "Conv",
    "Encoder",
    "Networks",
    "Policy",
    "Specs",
    "StochasticActor",
    "Value",
]
