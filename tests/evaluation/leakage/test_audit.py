import inspect

import numpy as np
import pytest

import trl_trading as tt
from tests.evaluation import leaky
from tests.helpers import TINY, random_bars, random_frame
from trl_trading import transforms as T
from trl_trading.data import split
from trl_trading.envs import Brackets, FlattenAt, MaxTurbulence, TradingEnv
from trl_trading.envs.account import AccountConfig
from trl_trading.evaluation.leakage.audit import audit

HOURLY = random_bars(bars=300, holes=True, freq="h")
ARGUMENTS = {
    "ExposureLimits": (0.5, 0.3),
    "Columns": (["extra"],),
    "TimeFrame": ("4h",),
    "Turbulence": (20,),
    "PotentialShaping": (0.9,),
}
BASES = {"MarketFeature", "Observation", "Overlay", "Penalty", "Reward"}
OF_GYM = {"Standardize"}  # a market refuses it
SHIPPED = [n for n in T.__all__ if inspect.isclass(getattr(T, n)) and n not in BASES | OF_GYM]


def findings(make, bars=HOURLY, **options):
    env = TradingEnv(bars, split(bars).train, **options)
    return audit(
        env, lambda: {"window": T.ReturnWindow(name="w"), "it": make(), "n": T.Normalize()}, 3
    )


@pytest.mark.parametrize("name", SHIPPED)
@pytest.mark.slow_variants
def test_every_shipped_transform_passes(name):
    account = AccountConfig(lot_size=int(name == "TrackingLots"))
    assert findings(lambda: getattr(T, name)(*ARGUMENTS.get(name, ())), account=account) == []


def test_the_rules_pass():
    rules = [FlattenAt("16:00"), MaxTurbulence(4, 20)]
    assert findings(T.AccountState, rules=rules, scheme=Brackets(), decide_every=3) == []


def test_an_honest_feature_passes():
    assert findings(leaky.honest) == []


@pytest.mark.parametrize(
    "name",
    [
        "centred",
        "scaled_on_everything",
        "back_filled_start",
        "back_filled_column",
        "back_filled_prices",
        "shifted",
        "coarse_too_early",
        "survivors",
        "next_range",
        "Body",
        "Timing",
        "Peek",
        "Hindsight",
    ],
)
def test_a_leak_is_caught_and_named(name):
    (found,) = findings(getattr(leaky, name), random_bars(bars=300, freq="h"))
    key = {"Hindsight": "reward", "Timing": "order"}.get(name, name)
    assert found.kind == "leak" and found.message.startswith(f"it ({name}) leaks through '{key}'")


@pytest.mark.parametrize(
    ("correlation", "said", "status"), [(0.1, "No look", 0), (0.4, "Note", 0), (-0.8, "Leak", 1)]
)
@pytest.mark.slow_variants
def test_columns_are_held_against_the_next_return(cli, correlation, said, status):
    table = random_frame(bars=600, assets=1)
    coming = table["close"].pct_change().shift(-1) / 0.02
    noise = np.random.default_rng(1).normal(size=600) * (1 - correlation**2) ** 0.5
    table.assign(tip=correlation * coming + noise).to_csv("p.csv", index=False)
    assert cli("audit", "data.path=p.csv", "data.features=[tip]", status=status).startswith(said)


def test_tomorrows_close_in_a_column_is_a_leak(cli):
    table = random_frame(assets=1)
    adjusted = table["close"] * np.linspace(0.2, 1, len(table))
    table.assign(adj_close=adjusted, target=table["close"].shift(-1)).to_csv("p.csv", index=False)
    assert "'target' leaks" in cli("train", "data.path=p.csv", "data.features=[target]", status=2)


@pytest.mark.slow
def test_train_stops_on_a_leak_unless_told_not_to(cli, tmp_path):
    mine = "+transforms.mine._target_=tests.evaluation.leaky.centred"
    assert "transforms.mine (centred) leaks" in cli("train", *TINY, mine, "out=run", status=2)
    assert not (tmp_path / "run").exists()
    with pytest.raises(tt.UserError, match="audit=false"):
        tt.train(tt.compose(*TINY), transforms=[leaky.centred()])
    cli("train", *TINY, mine, "out=run", "audit=false")
    assert "leaks" in cli("audit", "run=run", status=1)
