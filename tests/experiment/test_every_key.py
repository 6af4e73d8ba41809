"""Each key under `env` and `transforms` has its stated effect, from the config to the account.

Each case is worked on paper. Accounts start with 1,000, and pay no fee unless told to.
"""

import inspect
import pkgutil
import re

import numpy as np
import pandas as pd
import pytest
from omegaconf import OmegaConf

import trl_trading as tt
from tests.helpers import bars_of, frame, steps
from trl_trading import transforms as T
from trl_trading.data import Period
from trl_trading.envs import AccountConfig, RandomEpisodes, SequentialEpisodes
from trl_trading.experiment.build import make_transforms, market_env
from trl_trading.experiment.config import CONF, Config
from trl_trading.policies import Specs

DEFAULT_TRANSFORMS = ("window", "indicators", "account", "normalize", "reward")
BARE = tuple(f"transforms.{name}=null" for name in DEFAULT_TRANSFORMS)
ONE_ACCOUNT = ("env.num_envs=1", "env.cash=1000", "env.fee=0")

FLAT = bars_of([10] * 5, volume=[400] * 5, quoted=[0.02] * 5)
PAIR = bars_of({"A": [10, 10], "B": [10, 10]})
SECTORS = PAIR.replace(info=pd.DataFrame({"sector": ["x", "y"]}, ["A", "B"]))
SWINGS = bars_of({"A": [100 / 0.99, 100 / 0.9, *[100] * 5], "B": [100] * 7})
DAILY = 0.1 * 365**0.5
CARRY = 0.1 * 252**0.5  # a year's volatility at 10% a day, without weekends
YEAR = bars_of([10, 10], freq="365D")
MOVES = bars_of([10, 10, 12, 9], x=[0, 0, 2, 2])  # after the first fill, +20% and -25%
DELISTED = bars_of({"A": [1] * 4, "B": [10, 10, np.nan, np.nan]})
HOURS = bars_of([10] * 5, times=pd.date_range("2021-01-04 08:00", periods=5, freq="h", tz="UTC"))
JUMP = bars_of([100, 101, 100, 101, 100, 101, 121, 122])  # returns of 1%, and 20% on bar 6
ALL_IN, ROUND_TRIP, BUY_ONE = [1.0] * 4, [0.1, 0.0], [1.0, *[None] * 6]
LATE_BOTH, NONE = [None, None, [0.5, 0.5]], [0] * 4
ONE_SHARE, LIMIT = "env=shares env.max_shares=1", "env.order_type=limit"


def wick(high=100, low=100):
    """Bars at 100, of which the third reaches this high and this low."""
    high, low = ([100, 100, price, 100, 100, 100] for price in (high, low))
    return bars_of([100] * 6, open=[100] * 6, high=high, low=low)


# By key: its value and any settings that it needs, the bars, the actions, and an entry's values
# after each action.
ENV = {
    "decide_every": ("2", FLAT, [0.0, 0.0], "bar", [2, 4]),
    "cash": ("500", FLAT, [1.0], "position", [50]),
    "holdings": ("{A:5}", FLAT, [None], "equity", [1050]),
    "fill": ("close", bars_of([10, 20]), [0.5], "equity", [1500]),
    "fee": ("0.01", FLAT, ROUND_TRIP, "equity", [999, 998]),
    "order_type": ("limit", wick(), [None, 0.5], "position", [0, 0]),  # a touch is no fill
    "limit_offset": (f"0.02 {LIMIT}", wick(low=97), [None, 0.5], "equity", [1000, 1010]),
    "maker_fee": (
        f"-0.01 {LIMIT} env.spread=0.02", wick(low=99), [None, 0.5], "equity", [1000, 1005],
    ),
    "tick_size": (
        f"5 {LIMIT} env.limit_offset=0.01", wick(low=90), [None, 0.5], "equity", [1000, 1025],
    ),
    "sell_fee": ("0.03", FLAT, ROUND_TRIP, "equity", [1000, 997]),
    "min_fee": ("2.5", FLAT, ROUND_TRIP, "equity", [997.5, 995]),
    "spread": ("quoted", FLAT, ROUND_TRIP, "equity", [999, 998]),
    "impact": ("0.1", FLAT, [0.25], "equity", [1000 - 250 * 0.1 * (25 / 400) ** 0.5]),
    "max_volume_share": ("0.1", FLAT, [1.0], "position", [40]),
    "short": ("true", FLAT, [-0.5], "position", [-50]),
    "leverage": ("2", FLAT, [2.0], "position", [200]),
    # 50 shares on a loan of 4,000: equity 50 p - 4000 meets 10% of 50 p at p = 4000 / 45.
    "maintenance_margin": (
        "0.1 env.leverage=5 env.loan_rate=0", wick(low=85), [5.0, None], "equity",
        [1000, 50 * 4000 / 45 - 4000],
    ),
    # 200 contracts on a collateral of 1,000, which earns 10%. Their value of 2,000 costs nothing.
    "futures": (
        "true env.leverage=2 env.cash_rate=0.1 env.fill=close", YEAR, [2.0], "cash", [1100],
    ),
    "roll_cost": ("0.01 env.futures=true env.fill=close", YEAR, [0.5], "equity", [995]),
    "short_rate": ("0.1 env.short=true env.fill=close", YEAR, [-0.5], "equity", [1050 - 2.5]),
    "check_rates": ("false env.cash_rate=0.6", YEAR, [0.0], "equity", [1600]),
    "rate_unit": (
        "percent env.cash_rate=r", bars_of([10, 10], freq="365D", r=[0.25] * 2), [0.0], "equity",
        [1002.5],
    ),
    "max_net": ("0.2", PAIR, [[0.5, 0.4]], "position", [15, 5]),
    "max_group": ("{sector:0.3}", SECTORS, [[0.5, 0.2]], "position", [30, 20]),
    # With too few returns a beta is 1. With two, A's is 2 and B's is 0.
    "max_beta": ("0.4", SWINGS, LATE_BOTH, "position", [*NONE, 2, 2]),
    "beta_bars": ("2 env.max_beta=0.4", SWINGS, LATE_BOTH, "position", [*NONE, 2, 5]),
    # A moves by 10% a day, and the market trades on all 365 days.
    "target_volatility": (
        "0.2 env.volatility_bars=2", SWINGS, [None, None, [0.01, 0]],
        "position", [*NONE, 2 / DAILY, 0],
    ),
    "volatility_bars": (
        "2 env=risk env.max_weight=0.5", SWINGS, [None, None, [1, 0]],
        "position", [*NONE, 1 / DAILY, 0],
    ),
    "position_volatility": (
        "0.4 env=risk env.volatility_bars=2", SWINGS, [None, None, [0.5, 0]],
        "position", [*NONE, 1 / DAILY, 0],
    ),
    "lot_size": ("25", FLAT, [0.57], "position", [50]),
    "multiplier": (f"50 {ONE_SHARE}", MOVES, [1.0, None], "equity", [1000, 1100]),
    "min_trade": ("150", FLAT, [0.1, 0.2], "position", [0, 20]),
    "no_trade_band": ("0.15", FLAT, [0.1, 0.2], "position", [0, 20]),
    "cash_rate": ("0.1", YEAR, [0.0], "equity", [1100]),
    "loan_rate": ("0.1 env.leverage=2 env.fill=close", YEAR, [2.0], "equity", [900]),
    "borrow_rate": ("0.0365 env.short=true env.fill=close", FLAT, [-1.0], "equity", [999.9]),
    "funding_rate": ("0.001 env.fill=close", FLAT, [1.0], "equity", [997]),
    "funding_hours": ("24 env.funding_rate=0.001 env.fill=close", FLAT, [1.0], "equity", [999]),
    "delist_after": ("2", DELISTED, [[0, 0.5], None, None], "cash", [500, 500, 1000]),
    "delist_haircut": (
        "0.3 env.delist_after=2", DELISTED, [[0, 0.5], None, None], "cash", [500, 500, 850],
    ),
    # The four actions fill on the bars from 09:00, 10:00, 11:00 and 12:00.
    "flatten_at": ("11:00 env.timezone=UTC", HOURS, ALL_IN, "position", [100, 0, 100, 100]),
    "session": ("10:00-12:00 env.timezone=UTC", HOURS, ALL_IN, "position", [0, 100, 0, 0]),
    "timezone": ("Asia/Tokyo env.flatten_at=20:00", HOURS, ALL_IN, "position", [100, 0, 100, 100]),
    "max_drawdown": ("0.2", MOVES, ALL_IN, "terminated", [False, False, True]),
    "profit_target": ("0.15", MOVES, ALL_IN, "terminated", [False, True]),
    "max_turbulence": (
        f"25 env.turbulence_bars=4 {ONE_SHARE}", JUMP, BUY_ONE, "position", [*[1] * 6, 0],
    ),
    # The jump comes before there are six returns to compare it with.
    "turbulence_bars": (f"6 env.max_turbulence=25 {ONE_SHARE}", JUMP, BUY_ONE, "position", [1] * 7),
    "max_weight": ("0.1", PAIR, [[0.5, 0.05]], "position", [10, 5]),
    "max_gross": ("0.5", PAIR, [[0.5, 0.5]], "position", [25, 25]),
    "max_shares": ("7 env=shares", FLAT, [1.0], "position", [7]),
    "levels": ("[0,0.5] env=positions", FLAT, [1], "position", [50]),
    "stake": ("3 env=signals", FLAT, [1, 1], "position", [3, 6]),
    "max_stakes": ("2 env=signals", FLAT, [1, 1, 1], "position", [50, 100, 100]),
    "stops": ("[0.05] env=brackets", wick(low=90), [2, 0], "equity", [1000, 950]),
    "takes": ("[0.1] env=brackets", wick(high=120), [2, 0], "equity", [1000, 1100]),
    "size": ("0.5 env=brackets", wick(), [2], "position", [5]),
}  # fmt: skip
# Hourly bars from Monday 4 January 2021, without the five from 10:00 on the Tuesday.
WEEK = frame([10] * 200, freq="h").drop(index=range(34, 39))
# By key: its value, and what then holds for the start of every episode of four bars.
STARTS = {
    "start_days": ("[tue]", lambda times: times.day_name() == "Tuesday"),
    "start_at": ("08:00", lambda times: times.hour == 8),
    "max_gap": ("2h", lambda times: (times < "2021-01-05 06:00") | (times > "2021-01-05 09:00")),
}

# By transform: every option away from its default, the bars, and its entry on the last bar.
FEATURES = {
    "ReturnWindow": ("size:2", bars_of(np.exp([0, 1, 3, 6])), "returns", [2, 3]),
    "Indicators": ("names:[close_2_sma],scale_free:false", MOVES, "indicators", [10.5]),
    "Columns": ("names:[x],window:3,spans:null", MOVES, "columns", [0, 2, 2]),
    # A moves by 10% a day, and B by 1%. A span of 3 shows half of the first value.
    "ScaledReturns": (
        "horizons:[2],volatility_bars:2,carry:x,relative:false,clip:1.2,spans:[3],carry_bars:2,"
        "constant:true",
        bars_of({"A": [100, 110, 99], "B": [100, 101, 102.01]}, x={"A": [CARRY] * 3, "B": [0] * 3}),
        "scaled_returns", [np.log(0.99) / (0.1 * 2**0.5) / 2, 0.5, 0.5, 0.6, 0, 0.5],
    ),
    # A return of 20%, after +10% and -10%, whose variance is 0.02.
    "Turbulence": ("bars:2", bars_of([100, 110, 99, 118.8]), "turbulence", [0.2**2 / 0.02]),
    "AverageGradients": (
        "lengths:[2,4],window:1", bars_of([1, 2, 3, 6]), "gradients", np.log([6 / 4.5, 4.5 / 3]),
    ),
    "Ranks": ("horizons:[2]", bars_of({"A": [1, 4, 4], "B": [1, 1, 2]}), "ranks", [1, -1]),
    "Covariance": ("bars:2", bars_of(np.exp([0, 1, 3, 7])), "covariance", [2]),
    "TimeFrame": (
        "bar:2h,size:2", bars_of(np.exp([0, 1, 3, 6, 10, 15]), freq="h"), "returns_2h", [9, 5],
    ),
    "AccountHistory": ("size:2", bars_of([10, 10, 11, 11]), "history", [1, 10, 1, 0]),
}  # fmt: skip
# Every option away from its default, and the rewards for being all in during `MOVES`.
REWARDS = {
    "LogReturn": ("scale:2", 2 * np.log([1, 1.2, 0.75])),
    "Profit": ("scale:0.1", [0, 20, -30]),
    "ExcessReturn": ("scale:2,asset:B", 2 * np.log([1, 1.2 / 1.5, 0.75])),
    "MeanVariance": ("scale:2,risk_aversion:4", [0, 2 * (0.2 - 0.08), 2 * (-0.25 - 0.125)]),
    # After a return of 0 the moments are 0 and 0.005; after 0.2, they are 0.1 and 0.0225.
    "DifferentialSharpe": (
        "scale:2,rate:0.5,deviation:0.1",
        [0, 2 * 0.2 / 0.005**0.5, 2 * (0.0225 * -0.35 - 0.1 * 0.04 / 2) / 0.0125**1.5],
    ),
    "DrawdownPenalty": ("weight:2", [0, 0.2, -0.25 - 2 * 0.25]),
    "TurnoverPenalty": ("weight:0.1", [-0.1, 0.2, -0.25]),
    "LowCashPenalty": ("weight:2,min_cash:0.3", [-0.6, 0.2 - 0.6, -0.25 - 0.6]),
    "PotentialShaping": ("gamma:0.5,weight:2,of:exposure", [1, 0.2 + 1 - 2, -0.25 + 1 - 2]),
}
# Every option away from its default, the bars, and the positions of an account that wants half.
OVERLAYS = {
    # Returns of +10% and -10% have a variance of 0.02 a day, and the market trades every day.
    "VolatilityTarget": (
        "target:0.2,bars:2", bars_of([100, 110, *[99] * 5]), [200 / (0.02 * 365) ** 0.5 / 99],
    ),
    "ExposureLimits": (
        "max_net:0.4,max_beta:0.5,beta_bars:2,max_group:{sector:0.2}", SECTORS, [20, 20],
    ),
    "VolatilityScaling": (
        "target_volatility:0.2,volatility_bars:2", bars_of(SWINGS["close"]["A"].tolist()),
        [4.95, 4.5, 2 / DAILY * (1000 - 4.95 * 100 / 9) / 1000],
    ),
    "TurnoverCap": ("most:0.2", FLAT, [20, 40, 50]),
    "StopLoss": ("distance:0.1,cooldown:2", wick(low=80), [5, 0, 0, 0, 950 / 2 / 100]),
}  # fmt: skip


def played(overrides, bars, actions):
    """What follows each action, in the env of these overrides."""
    config = Config.of(tt.compose(*ONE_ACCOUNT, *overrides))
    pipeline = make_transforms(config)
    env = market_env(config, bars, Period.whole(bars), pipeline, SequentialEpisodes())
    return steps(env, actions)["next"]


def added(name, options):
    return f"+transforms.it={{_target_:trl_trading.transforms.{name},{options}}}"


def close_to(expected):
    return pytest.approx(list(expected), rel=1e-6, abs=1e-5)


def test_no_key_is_left_out():
    keys = {key for file in CONF.glob("env/*.yaml") for key in OmegaConf.load(file)}
    assert keys - {"defaults", "_target_", "env"} == {
        *ENV,
        *STARTS,
        "num_envs",
        "episode_bars",
        *("currency", "rounding"),  # which test_currencies and test_risk_model have
    }
    cases = {name: case[0] for name, case in (FEATURES | REWARDS | OVERLAYS).items()}
    cases |= {"Normalize": "clip:", "Standardize": "steps:,clip:"}  # each has a test of its own
    cases |= {"RiskModel": "shrinkage:,age:"}
    bases = {
        "MarketFeature",
        "Observation",
        "Overlay",
        "Penalty",
        "Reward",
        "market_feature",
        "pure",
    }
    for name in set(T.__all__) - bases:
        options = set(inspect.signature(getattr(T, name)).parameters) - {"name", "args", "kwargs"}
        assert options == set(re.findall(r"(?<!{)\b(\w+):", cases.get(name, ""))), name


@pytest.mark.parametrize("key", ENV)
def test_an_env_key_has_its_effect(key):
    value, bars, actions, entry, expected = ENV[key]
    after = played([*BARE, *f"env.{key}={value}".split()], bars, actions)
    assert after[entry].flatten().double().tolist() == close_to(map(float, expected))


def test_there_are_as_many_accounts_and_bars_as_were_asked_for():
    env = tt.make_env(tt.compose(*BARE, "env.num_envs=5", "env.episode_bars=7"), bars=WEEK)
    assert env.rollout(100)["next", "truncated"][..., 0].tolist() == [[False] * 6 + [True]] * 5


@pytest.mark.parametrize("key", STARTS)
def test_a_key_narrows_where_episodes_start(key):
    def starts(*overrides):
        config = tt.compose(*BARE, "env.num_envs=512", "env.episode_bars=4", *overrides)
        env = tt.make_env(config, bars=WEEK)
        return env.bars.times[env.reset()["bar"].numpy()]

    value, is_allowed = STARTS[key]
    assert is_allowed(starts(f"env.{key}={value}")).all() and not is_allowed(starts()).all()


@pytest.mark.parametrize("name", FEATURES)
def test_a_features_options_have_their_effect(name):
    options, bars, entry, expected = FEATURES[name]
    after = played([*BARE, added(name, options)], bars, [1.0] * len(bars))
    assert after[entry][-1].flatten().tolist() == close_to(expected)


@pytest.mark.parametrize("name", REWARDS)
def test_a_rewards_options_have_their_effect(name):
    options, expected = REWARDS[name]
    bars = bars_of({"A": [10, 10, 12, 9], "B": [10, 10, 15, 15]})
    after = played([*BARE, added(name, options)], bars, [[1.0, 0.0]] * 3)
    assert after["reward"].flatten().tolist() == close_to(expected)


@pytest.mark.parametrize("name", OVERLAYS)
def test_an_overlays_options_have_their_effect(name):
    options, bars, expected = OVERLAYS[name]
    after = played([*BARE, added(name, options)], bars, [0.5] * len(expected))
    assert after["position"].flatten().tolist() == close_to(expected)


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        ("transforms.normalize.clip=5", [-1, 1, 1]),
        ("transforms.normalize.clip=0.5", [-0.5, 0.5, 0.5]),
        ("transforms.normalize=null", [0, 2, 2]),
    ],
)
def test_normalize_scales_clips_and_can_be_dropped(chosen, expected):
    # The column is 0, 0, 2, 2: its mean is 1, and so is its deviation.
    after = played([*BARE[:2], "data.features=[x]", chosen], MOVES, ALL_IN)
    assert after["columns"].flatten().tolist() == close_to(expected)


@pytest.mark.parametrize(
    ("dropped", "expected"),
    [((), 100 * np.log([1, 1.2, 0.75])), (["transforms.reward=null"], [0, 0.2, -0.25])],
)
def test_without_the_default_reward_it_is_the_simple_return(dropped, expected):
    after = played([*BARE[:2], *dropped], MOVES, ALL_IN)
    assert after["reward"].flatten().tolist() == close_to(expected)


@pytest.mark.parametrize(
    ("name", "entry"), [("window", "returns"), ("indicators", "indicators"), ("account", "account")]
)
def test_dropping_a_feature_hides_it_and_no_other(name, entry):
    env = tt.make_env(tt.compose(f"transforms.{name}=null"), bars=WEEK)
    assert set(Specs.of(env).observations) == {"returns", "indicators", "account"} - {entry}


def test_the_options_of_standardize_take_effect():
    def seen(steps, clip):
        config = tt.compose("env=gym", "env.id=Pendulum-v1", "env.num_envs=2")
        return tt.make_env(config, transforms=[T.Standardize(steps, clip)]).reset()["observation"]

    assert not seen(5, 10).equal(seen(9, 10))
    assert seen(5, 0.25).abs().max() == 0.25


def test_the_config_and_the_constructors_have_the_same_defaults():
    shared = OmegaConf.to_container(OmegaConf.load(CONF / "env" / "account.yaml"))
    assert (vars(AccountConfig()) | vars(RandomEpisodes())).items() <= shared.items()
    files = [f for group in ("env", "policy", "loss", "collector") for f in CONF.glob(f"{group}/*")]
    nodes = [OmegaConf.load(file) for file in files]
    nodes += OmegaConf.load(CONF / "transforms" / "default.yaml").values()
    for node in map(OmegaConf.to_container, nodes):
        node.pop("defaults", None)
        if (target := node.pop("_target_", "")).startswith("trl_trading"):
            parameters = inspect.signature(pkgutil.resolve_name(target)).parameters
            for key, value in node.items():
                default = parameters[key].default if key in parameters else inspect.Parameter.empty
                value = pkgutil.resolve_name(value["_target_"]) if key == "optimizer" else value
                same = list(default) == value if isinstance(default, tuple) else default == value
                assert same or default is inspect.Parameter.empty or value == {}, (target, key)
