"""Every part of the user's own is audited before training, and the right one is named."""

from functools import cache

import numpy as np
import pytest
from torchrl.envs import CatTensors, Compose, ObservationNorm

import trl_trading as tt
from tests.evaluation import leaky
from tests.helpers import TINY, bars_of, random_bars
from trl_trading import transforms as T
from trl_trading.data import split
from trl_trading.envs import TradingEnv
from trl_trading.evaluation.leakage.audit import audit
from trl_trading.experiment.config import Config
from trl_trading.experiment.data import make_bars
from trl_trading.experiment.experiment import Experiment
from trl_trading.tasks.trading.audit import _own_findings, audit_before_training

DAILY = random_bars(bars=300, assets=2)
YEARLY = random_bars(bars=150, assets=2, freq="YS")  # a calendar that takes few cuts
HOURLY = random_bars(bars=1600, assets=1, freq="h")
SCHEME = "env._target_=tests.evaluation.leaky."


@cache
def config(*overrides):
    return Config.of(tt.compose("transforms.indicators=null", *overrides))


def _quick_findings(config, bars, passed):
    return _own_findings(Experiment(config, None, passed).replace(bars=bars))


def unchecked(config, bars, passed):
    experiment = Experiment(config, None, passed).replace(bars=bars)
    return audit_before_training(experiment.configured(audit=False))


def found(*passed, overrides=(), bars=YEARLY):
    return _quick_findings(config(*overrides), bars, passed)


def leak(*passed, **options):
    (finding,) = found(*passed, **options)
    assert finding.kind == "leak"
    return finding.message


@pytest.mark.parametrize("command", ["train", "walkforward"])
def test_a_scheme_that_looks_ahead_is_refused(cli, command):
    said = cli(command, *TINY, SCHEME + "Centred", status=2)
    assert "env (Centred) leaks through 'order'" in said and "transforms." not in said


def test_the_audit_command_blames_the_scheme_alone(cli):
    said = cli("audit", *TINY[:3], SCHEME + "Centred", "transforms.indicators=null", status=1)
    assert said.startswith("Leak: env (Centred) leaks") and said.count("Leak") == 1


def test_a_rule_is_named():
    env = TradingEnv(DAILY, split(DAILY).train, rules=[leaky.Dodge()])
    (finding,) = audit(env, lambda: {"window": T.ReturnWindow(), "account": T.AccountState()}, 2)
    assert finding.message.startswith("rules[0] (Dodge) leaks through 'schedule'")


@pytest.mark.slow
def test_parts_that_only_pass_a_leak_on_are_not_blamed():
    joined = CatTensors(["centred"], "joined", del_keys=False)
    first, second = found(leaky.Smoothed(ahead=1), leaky.centred(), joined, T.AccountHistory())
    assert first.message.startswith("transforms[0] (Smoothed) leaks through 'order'")
    assert second.message.startswith("transforms[1] (centred) leaks through 'centred'")


def test_a_feature_in_a_compose_is_audited():
    assert leak(Compose(leaky.centred())).startswith("transforms[0] (Compose) leaks through")


@pytest.mark.parametrize(
    ("when", "bars"),
    [("fridays", DAILY), ("third_fridays", DAILY), ("month_ends", HOURLY), ("last_hour", HOURLY)],
)
def test_a_feature_that_leaks_on_some_bars_is_caught(when, bars):
    assert "(sometimes) leaks through 'sometimes'" in leak(leaky.sometimes(when=when), bars=bars)


def test_a_feature_that_is_mostly_zero_is_cut_where_it_is_not():
    assert "(seldom) leaks through 'seldom'" in leak(leaky.seldom(), bars=HOURLY)


def test_other_parts_that_leak_on_some_bars_are_caught():
    assert leak(overrides=[SCHEME + "MonthEndScheme"], bars=DAILY).startswith(
        "env (MonthEndScheme) leaks"
    )
    reward = "transforms.reward._target_=tests.evaluation.leaky.FridayReward"
    assert "(FridayReward) leaks through 'reward'" in leak(overrides=[reward], bars=DAILY)


@pytest.mark.parametrize(
    "key", [len, id, lambda bars: bars.times[0], lambda bars: tuple(bars.times)]
)
def test_a_cache_hides_no_leak(key):
    # The next bar's range is uncorrelated with returns, so only altered bars can show it.
    feature = leaky.memoised(key, lambda bars: (bars["high"] / bars["low"]).shift(-1))
    assert "(Memoised) leaks through 'kept'" in leak(feature())


def test_a_cache_hides_no_leak_on_fridays():
    def fridays(bars):
        return bars["close"].pct_change().shift(-1).mul(bars.times.day_of_week == 4, axis=0)

    assert "(Memoised) leaks" in leak(leaky.memoised(len, fridays)(), bars=DAILY)


@pytest.mark.slow
def test_a_centred_mean_is_caught_however_it_is_kept():
    assert "(lru_cached) leaks" in leak(leaky.lru_cached())
    note, finding = found(leaky.memoised(lambda bars: "once")())
    assert "remove the cache" in note.message and "(Memoised) leaks: " in finding.message
    mean = YEARLY["close"].rolling(5, center=True).mean()
    assert "leaks: " in leak(
        T.market_feature(lambda bars: (bars["close"] / mean).reindex(bars.times))()
    )
    assert "(Given) leaks: " in leak(leaky.Given(leaky.centred_gap(YEARLY)))


def test_a_feature_that_ignores_the_bars_gets_a_note_that_is_returned():
    feature = leaky.memoised(lambda bars: "once", lambda bars: bars["close"].pct_change(5))
    (note,) = audit_before_training(Experiment(config(), None, [feature()]).replace(bars=YEARLY))
    assert note.startswith("transforms[0] (Memoised) is not fully audited for look-ahead")


@pytest.mark.parametrize("key", [len, id])
def test_an_honest_cache_passes_and_is_left_with_true_values(key):
    feature = leaky.memoised(key, lambda bars: bars["close"].pct_change(5))
    whole = random_bars(bars=400, assets=2, freq="YS")
    assert found(feature(), bars=whole) == []
    for bars in [whole, *(whole.head(rows) for rows in range(250, 400))]:  # as folds are
        np.testing.assert_array_equal(feature().compute(bars), bars["close"].pct_change(5))


def test_honest_parts_pass():
    scaled = ObservationNorm(loc=0.0, scale=2.0, in_keys=["returns"], out_keys=["scaled"])
    parts = leaky.weekday(), leaky.Smoothed(), scaled, leaky.Given(YEARLY["close"].pct_change())
    assert found(*parts, overrides=[SCHEME + "Trailing"]) == []


def test_a_feature_of_past_prices_passes_however_predictable_the_market():
    # A sine's level says nothing of the next return, and all of the one a quarter turn later.
    waves = bars_of(100 + np.sin(np.arange(150) * np.pi / 10), freq="YS")
    assert found(T.market_feature(lambda bars: bars["close"])(), bars=waves) == []


def test_a_part_that_cannot_be_audited_gets_a_note_and_hides_no_other():
    (note,) = found(overrides=[SCHEME + "Fussy"])
    assert note.kind == "note" and "env (Fussy) is not fully audited" in note.message
    assert "ValueError: a jump" in note.message
    leaking, random = sorted(found(leaky.unseeded(), leaky.centred()), key=lambda each: each.kind)
    assert (random.kind, leaking.kind) == ("note", "leak") and "at random" in random.message


def test_own_parts_names_what_there_is_to_audit():
    mine = config(SCHEME + "Trailing", "data.features=[extra]")
    named = ["env (Trailing)", "transforms[0] (honest)", "the column 'extra'"]
    assert ", ".join(named) in unchecked(mine, DAILY, [leaky.honest()])[0]
    assert unchecked(config(), DAILY, [T.Calendar()]) == ()


def test_a_synthetic_signal_is_trusted_unless_it_has_been_replaced():
    delayed = config("data=delayed", "data.bars=600", "data.strength=0.05")
    bars = make_bars(delayed)
    assert unchecked(delayed, bars, ()) == ()
    shown = T.market_feature(lambda bars: bars["signal"])
    assert _quick_findings(delayed, bars, [shown()]) == []
    replaced = bars.with_fields({"signal": bars["close"].pct_change().shift(-9).to_numpy()})
    (finding,) = _quick_findings(delayed, replaced, ())
    assert finding.kind == "leak" and "the return 9 bars ahead" in finding.message
