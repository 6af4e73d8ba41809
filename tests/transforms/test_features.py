import numpy as np
import pandas as pd
import pytest
import torch
from torchrl.envs import Compose, Transform, TransformedEnv, check_env_specs

import trl_trading as tt
from tests.helpers import account, bars_of, frame, random_bars, steps
from trl_trading import transforms as T
from trl_trading.data import split
from trl_trading.envs import Brackets, MaxDrawdown, TradingEnv, derive
from trl_trading.policies import Specs

NAN = np.nan


def table(bars, feature, *others):
    """The feature on every bar."""
    account(bars, feature, *others).reset()
    return feature.gather(torch.arange(len(bars))).numpy()


def test_the_window_holds_each_assets_last_returns_oldest_first():
    bars = bars_of({"A": np.exp([0, 1, 3, 6, 10]), "B": np.exp([NAN, 0, NAN, 5, 4])})
    assert account(bars, T.ReturnWindow(3)).reset()["bar"] == 3
    seen = table(bars, T.ReturnWindow(3))
    np.testing.assert_allclose(seen[4, :, :, 0], [[2, 3, 4], [0, 5, -1]], atol=1e-6)


def test_statistics_are_pooled_over_assets_and_come_from_the_training_period_alone():
    # The six training rows hold A's 1, 1, 1, 1 and B's 3, 3, 3, 3: mean 2, deviation 1.
    x = {"A": [NAN, NAN, 1, 1, 1, 1, 4, 4, 4, 99], "B": [NAN, NAN, 3, 3, 3, 3, 0, 0, 0, 0]}
    x["C"] = [NAN] * 8 + [5, 5]
    bars = bars_of({"A": [1] * 10, "B": [1] * 10, "C": [NAN] * 8 + [1, 1]}, x=x)
    pipeline = Compose(T.Normalize(), T.Columns(["x"]))
    rollout = TransformedEnv(TradingEnv(bars, split(bars).test), pipeline).rollout(1)[0, 0]
    assert rollout["columns"].flatten().tolist() == [2, -2, 3]
    assert rollout["next", "columns"].flatten().tolist() == [5, -2, 3]


def test_scaling_the_test_period_changes_no_statistic_and_no_earlier_feature():
    prices = 100 + np.random.default_rng(0).normal(size=200).cumsum()

    def fitted(close):
        env = tt.make_env(tt.compose("data.drop_suspects=false"), bars=frame(close))
        window, indicators, *_ = env.transform
        rows = torch.arange(180)
        statistics = env.transform[-2].statistics.values()
        return [window.gather(rows), indicators.gather(rows), *statistics]

    altered = prices * np.where(np.arange(200) >= 180, 10, 1)
    assert all(map(torch.equal, fitted(prices), fitted(altered)))


def test_a_function_is_computed_once_for_all_periods():
    calls = []

    @T.market_feature
    def level(bars, power=1):
        calls.append(power)
        return [bars["close"] ** power, bars["close"].sum(axis=1)]

    bars = bars_of({"A": np.arange(1.0, 21), "B": [1] * 20})
    env = account(bars, level(power=2, window=2))
    env.rollout(5)
    seen = derive(env, period=split(bars).test).reset()["level"]
    assert seen[0].tolist() == [[[256, 17], [289, 18]], [[1, 17], [1, 18]]]
    assert calls == [2]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda b: b["close"].to_numpy()[1:], "has shape"),
        (lambda b: b["close"] / 0, "infinite for A"),
    ],
)
def test_a_bad_feature_is_refused(function, message):
    with pytest.raises(tt.UserError, match=message):
        account(bars_of([1, 2, 3]), T.market_feature(function)()).reset()


def test_a_coarse_bar_shows_once_it_has_closed():
    def seen(spike):
        close = np.where(np.arange(40) == 29, spike, 100.0)
        return table(bars_of(close, freq="min"), T.TimeFrame("5min", size=2))[:, 0]

    # The bar stamped 00:29 closes at 00:30, and with it the coarse bar from 00:25.
    changed = (seen(999) != seen(100)).any(-1)
    assert changed.nonzero()[0][0] == 29
    np.testing.assert_allclose(
        seen(999)[[29, 33, 34]], np.log(9.99) * np.array([[1, 0], [1, 0], [-1, 1]]), rtol=1e-6
    )


def test_bars_stamped_at_their_end_close_a_coarse_bar_one_row_later():
    bars = tt.load_bars(frame(np.arange(1.0, 13), freq="min"), stamp="end")
    seen = table(bars, T.TimeFrame("5min", size=1))[:, 0, 0]
    np.testing.assert_allclose(seen[4:6], [0, np.log(6 / 1)], rtol=1e-6)


def test_gradients_step_from_the_close_through_the_averages():
    seen = table(bars_of([1, 2, 3, 6]), T.AverageGradients([2, 4], window=1))
    np.testing.assert_allclose(seen[3, 0, 0], np.log([6 / 4.5, 4.5 / 3]), rtol=1e-6)


def test_ranks_run_from_minus_one_to_one_among_the_assets_with_a_price():
    bars = bars_of({"A": [1, 3, 3], "B": [1, 2, NAN], "C": [1, 1, 2]})
    assert table(bars, T.Ranks([1]))[1:, :, 0].tolist() == [[1, 0, -1], [-1, 0, 1]]


def test_covariance_agrees_with_numpy():
    bars = random_bars()
    expected = np.cov(np.diff(np.log(bars.array("close")), axis=0)[-10:].T)
    np.testing.assert_allclose(table(bars, T.Covariance(10))[-1], expected, rtol=1e-5)


def test_the_calendar_at_six_on_a_monday():
    bars = bars_of([1, 1], times=pd.to_datetime(["2021-01-04 06:00", "2021-01-04 07:00"]))
    week = 2 * np.pi / 28
    expected = [1, 0, np.sin(week), np.cos(week)]
    np.testing.assert_allclose(table(bars, T.Calendar())[0, :4], expected, atol=1e-6)


def test_the_account_shows_how_near_its_stop_its_target_and_its_end_it_is():
    prices = [100, 100, 98]
    bars = bars_of(prices, open=[100] * 3, high=[100] * 3, low=prices)
    env = account(bars, T.AccountState(), scheme=Brackets([0.05], [0.1]), rules=[MaxDrawdown(0.2)])
    seen = steps(env, [2, 0])["next", "account"][-1, 0]
    assert seen.tolist() == pytest.approx([1, 1, 0.4, -0.2, 0.1])


def test_the_history_has_a_row_for_every_bar_between_decisions():
    env = account(bars_of([10, 10, 11, 11, 11]), T.AccountHistory(3), decide_every=2)
    seen = steps(env, [1.0, 1.0])["next", "history"][:, 0]
    np.testing.assert_allclose(seen, [[[0, 0], [1, 0], [1, 10]], [[1, 10], [1, 0], [1, 0]]])


def test_the_policy_sees_what_a_plain_transform_adds_but_no_bookkeeping():
    class Doubled(Transform):
        def __init__(self):
            super().__init__(in_keys=["account"], out_keys=["doubled"])

        def _apply_transform(self, value):
            return 2 * value

        def _reset(self, tensordict, fresh):
            return self._call(fresh)

        def transform_observation_spec(self, spec):
            return spec.set("doubled", spec["account"].clone())

    env = account(random_bars(), T.AccountState(), Doubled(), T.DifferentialSharpe())
    check_env_specs(env)
    assert Specs.of(env).observations == {"account": (3, 2), "doubled": (3, 2)}


def test_two_transforms_cannot_share_a_name():
    with pytest.raises(tt.UserError, match="another `name`"):
        check_env_specs(account(random_bars(), T.Ranks(), T.Ranks()))
