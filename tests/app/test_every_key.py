"""Each key under `env` and `transforms` changes what happens."""

import hashlib
import inspect
import pkgutil
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from omegaconf import OmegaConf

import trl_trading as tt
from tests.helpers import random_frame
from trl_trading import transforms as T
from trl_trading.config.schema import CONF
from trl_trading.envs import AccountConfig, RandomEpisodes

MARGIN = "env.leverage=10"
# A key's new value, and the settings that it needs to matter.
ENV = {
    "num_envs": ("5",),
    "decide_every": ("2",),
    "episode_bars": ("7",),
    "start_days": ("[tue]",),
    "start_at": ("10:00",),
    "max_gap": ("2h", "env.episode_bars=20"),
    "cash": ("5",),
    "holdings": ("{A:1}",),
    "fill": ("close",),
    "fee": ("0.002",),
    "sell_fee": ("0.002",),
    "min_fee": ("50",),
    "spread": ("extra",),
    "impact": ("0.01",),
    "max_volume_share": ("0.01",),
    "short": ("true",),
    "leverage": ("2",),
    "maintenance_margin": ("0.09", MARGIN),
    "lot_size": ("10",),
    "multiplier": ("10",),
    "min_trade": ("9000",),
    "no_trade_band": ("0.1",),
    "cash_rate": ("0.1",),
    "loan_rate": ("0.1", MARGIN),
    "borrow_rate": ("0.1", "env.short=true"),
    "funding_rate": ("0.001",),
    "funding_hours": ("1", "env.funding_rate=0.001"),
    "delist_after": ("2",),
    "delist_haircut": ("0.5", "env.delist_after=2"),
    "flatten_at": ("16:00",),
    "session": ("09:00-16:00",),
    "timezone": ("Asia/Tokyo", "env.flatten_at=16:00", "data.timezone=UTC"),
    "max_drawdown": ("0.02",),
    "profit_target": ("0.02",),
    "max_turbulence": ("2", "env.max_turbulence=9", "env.turbulence_bars=10"),
    "turbulence_bars": ("20", "env.max_turbulence=3", "env.turbulence_bars=10"),
    "max_weight": ("0.1",),
    "max_gross": ("0.5",),
    "max_shares": ("7", "env=shares"),
    "levels": ("[0,0.5]", "env=positions"),
    "stake": ("3", "env=signals"),
    "max_stakes": ("2", "env=signals"),
    "stops": ("[0.005,0.006]", "env=brackets"),
    "takes": ("[0.005,0.006]", "env=brackets"),
    "size": ("0.5", "env=brackets"),
}
# For each transform, two values of each option.
OPTIONS = {
    "ReturnWindow": {"size": (3, 4)},
    "Indicators": {"names": ("[macd]", "[atr_5]"), "scale_free": ("true", "false")},
    "Columns": {"names": ("[extra]", "[volume]"), "window": (2, 3)},
    "Turbulence": {"bars": (10, 11)},
    "AverageGradients": {"lengths": ("[2,4]", "[2,5]"), "window": (2, 3)},
    "Ranks": {"horizons": ("[2]", "[3]")},
    "Covariance": {"bars": (5, 6)},
    "TimeFrame": {"bar": ("2h", "3h"), "size": (2, 3)},
    "AccountHistory": {"size": (2, 3)},
    "Normalize": {"clip": (1, 2)},
    "LogReturn": {"scale": (1, 2)},
    "Profit": {"scale": (1, 2)},
    "ExcessReturn": {"scale": (1, 2), "asset": ("A", "B")},
    "MeanVariance": {"scale": (1, 2), "risk_aversion": (1, 2)},
    "DifferentialSharpe": {"scale": (1, 2), "rate": (0.1, 0.2), "deviation": (0.1, 0.2)},
    "DrawdownPenalty": {"weight": (1, 2)},
    "TurnoverPenalty": {"weight": (1, 2)},
    "LowCashPenalty": {"weight": (1, 2), "min_cash": (0.1, 0.2)},
    "PotentialShaping": {"gamma": (0.5, 1), "weight": (1, 2), "of": ("exposure", "open_profit")},
    "VolatilityTarget": {"target": (0.1, 0.2), "bars": (3, 4)},
    "TurnoverCap": {"most": (0.1, 0.2)},
    "StopLoss": {"distance": (0.01, 0.02), "cooldown": (1, 3)},
}


@cache
def behaviour(*overrides):
    table = random_frame(bars=200, holes=True, freq="h")
    table["time"] += np.where(table["time"] > "2021-01-06", 5, 0) * pd.Timedelta("1h")
    cfg = tt.compose("env.num_envs=16", *overrides)
    torch.manual_seed(0)
    rollout = tt.make_env(cfg, bars=table).rollout(56, break_when_any_done=False)
    parts = [value.numpy().tobytes() for _, value in sorted(rollout.flatten_keys().items())]
    return hashlib.sha256(b"".join(parts)).hexdigest()


def test_no_key_is_left_out():
    keys = {key for file in CONF.glob("env/*.yaml") for key in OmegaConf.load(file)}
    assert keys - {"defaults", "_target_", "id", "env"} == set(ENV)
    bases = {"MarketFeature", "Observation", "Overlay", "Penalty", "Reward", "market_feature"}
    for name in set(T.__all__) - bases - {"Standardize"}:  # which has the next test
        options = set(inspect.signature(getattr(T, name)).parameters) - {"name"}
        assert options == set(OPTIONS.get(name, ())), name


def test_the_options_of_standardize_take_effect():
    def seen(steps, clip):
        config = tt.compose("env=gym", "env.id=Pendulum-v1", "env.num_envs=2")
        return tt.make_env(config, transforms=[T.Standardize(steps, clip)]).reset()["observation"]

    assert set(inspect.signature(T.Standardize).parameters) == {"steps", "clip"}
    assert not seen(5, 10).equal(seen(9, 10))
    assert seen(5, 0.25).abs().max() == 0.25


@pytest.mark.parametrize("key", ENV)
def test_an_env_key_takes_effect(key):
    value, *needs = ENV[key]
    assert behaviour(*needs, f"env.{key}={value}") != behaviour(*needs)


@pytest.mark.parametrize("name", OPTIONS)
def test_a_transforms_options_take_effect(name):
    def with_(**values):
        replaced = {"ReturnWindow": "window", "Indicators": "indicators", "Normalize": "normalize"}
        dropped = (
            "reward" if issubclass(getattr(T, name), T.Reward) else replaced.get(name, "columns")
        )
        added = [f"+transforms.it.{key}={value}" for key, value in values.items()]
        target = f"+transforms.it._target_=trl_trading.transforms.{name}"
        return behaviour(f"transforms.{dropped}=null", target, *added)

    firsts = {key: pair[0] for key, pair in OPTIONS[name].items()}
    for key, (_, second) in OPTIONS[name].items():
        assert with_(**firsts | {key: second}) != with_(**firsts), key


@pytest.mark.parametrize("name", ["window", "indicators", "account", "normalize", "reward"])
def test_dropping_a_transform_takes_effect(name):
    assert behaviour(f"transforms.{name}=null") != behaviour()


def test_the_config_and_the_constructors_have_the_same_defaults():
    shared = OmegaConf.to_container(OmegaConf.load(CONF / "env" / "account.yaml"))
    assert (vars(AccountConfig()) | vars(RandomEpisodes())).items() <= shared.items()
    files = [f for group in ("env", "policy", "loss", "collector") for f in CONF.glob(f"{group}/*")]
    nodes = [OmegaConf.load(file) for file in files]
    nodes += OmegaConf.load(CONF / "transforms" / "default.yaml").values()
    for node in map(OmegaConf.to_container, nodes):
        node.pop("defaults", None)
        if target := node.pop("_target_", None):
            parameters = inspect.signature(pkgutil.resolve_name(target)).parameters
            for key, value in node.items():
                default = parameters[key].default if key in parameters else inspect.Parameter.empty
                same = list(default) == value if isinstance(default, tuple) else default == value
                assert same or default is inspect.Parameter.empty or value == {}, (target, key)
