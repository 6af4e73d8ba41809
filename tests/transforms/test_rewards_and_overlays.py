"""Each case is worked on paper. Accounts start with 1,000."""

import numpy as np
import pytest

import trl_trading as tt
from tests.helpers import account, bars_of, fills, random_bars, steps, trade
from trl_trading import transforms as T
from trl_trading.envs import Signals

# All in at 10, then +20% and -25%.
BARS = bars_of([10, 10, 12, 9])
LOGS = np.log([1, 1.2, 0.75])


def rewards(*transforms, bars=BARS, actions=(1.0, 1.0, 1.0)):
    return steps(account(bars, *transforms), actions)["next", "reward"].flatten().tolist()


@pytest.mark.parametrize(
    ("transforms", "expected"),
    [
        ([], [0, 0.2, -0.25]),
        ([T.LogReturn(scale=2)], 2 * LOGS),
        ([T.Profit(scale=0.1)], [0, 20, -30]),
        ([T.MeanVariance(scale=1, risk_aversion=4)], [0, 0.2 - 0.08, -0.25 - 0.125]),
        ([T.DrawdownPenalty(2)], [0, 0.2, -0.75]),
        ([T.TurnoverPenalty(0.1)], [-0.1, 0.2, -0.25]),
        ([T.LowCashPenalty(1, min_cash=0.3)], [-0.3, -0.1, -0.55]),
        # Open profit over equity is 0, then 200 / 1200, then -100 / 900.
        ([T.PotentialShaping(gamma=0.5)], [0, 0.2 + 1 / 12, -0.25 - 1 / 18 - 1 / 6]),
        ([T.PotentialShaping(gamma=0.5, of="exposure")], [0.5, -0.3, -0.75]),
    ],
)
def test_rewards(transforms, expected):
    assert rewards(*transforms) == pytest.approx(list(expected), abs=1e-6)


def test_excess_return_is_over_equal_weights_or_a_named_asset():
    options = {"bars": bars_of({"A": [1, 1.2], "B": [1, 1]}), "actions": [0.0]}
    assert rewards(T.ExcessReturn(1), **options) == pytest.approx([-np.log(1.1)])
    assert rewards(T.ExcessReturn(1, asset="A"), **options) == pytest.approx([-np.log(1.2)])


def test_the_differential_sharpe_ratio():
    # After a return of 0 the moments are 0 and 0.005; after 0.2, they are 0.1 and 0.0225.
    third = (0.0225 * -0.35 - 0.1 * (0.0625 - 0.0225) / 2) / 0.0125**1.5
    reward = T.DifferentialSharpe(rate=0.5, deviation=0.1)
    assert rewards(reward) == pytest.approx([0, 0.2 / 0.005**0.5, third])


def test_log_returns_add_up_to_the_log_of_growth():
    rollout = account(random_bars(), T.LogReturn(scale=1), fee=0.001).rollout(50)[0]["next"]
    growth = rollout["equity"][-1].item() / 1000
    assert rollout["reward"].sum().item() == pytest.approx(np.log(growth), abs=1e-6)


def test_a_reward_that_would_discard_a_penalty_is_refused():
    with pytest.raises(tt.UserError, match="would discard"):
        rewards(T.TurnoverPenalty(), T.LogReturn())


@pytest.mark.parametrize(("target", "weight"), [(0.2, 0.2 / (0.02 * 365) ** 0.5), (9, 1)])
def test_volatility_targeting_scales_down_and_never_up(target, weight):
    # Returns of +10% and -10% have a variance of 0.02 a day, and the market trades every day.
    bars = bars_of([100, 110, 99, 99, 99, 99, 99])
    result = trade(bars, [1.0], T.VolatilityTarget(target, bars=2))
    assert result.weights["A"].iloc[1] == pytest.approx(weight)


def test_the_turnover_cap_works_with_any_scheme():
    bars = bars_of({"A": [10, 10], "B": [10, 10]})
    capped = [(1, 5, 10, "turnover_cap"), (1, 15, 10, "turnover_cap")]
    assert fills(trade(bars, [[0.2, 0.6]], T.TurnoverCap(0.2))) == capped
    scheme = Signals(stake={"A": 10, "B": 30})
    assert fills(trade(bars, [[1, 1]], T.TurnoverCap(0.2), scheme=scheme)) == capped


def test_a_stop_loss_is_measured_from_the_average_price_and_has_a_cooldown():
    # One share at 100 and one at 120 average 110, so the stop is at 99.
    close = [100, 120, 120, 120, 120, 120, 120]
    bars = bars_of(close, open=[100, 100, *close[2:]], low=[100, 100, 120, 98, 120, 120, 120])
    overlay = T.StopLoss(0.1, cooldown=2)
    result = trade(bars, [1, 1, 0, 1, 1, 1], overlay, scheme=Signals(stake=1))
    assert fills(result)[2:] == [(3, -2, 99, "stop_loss"), (6, 1, 120, "order")]


def test_a_gap_through_the_stop_comes_before_an_order_to_add():
    result = trade(bars_of([100, 100, 90], open=[100, 100, 90]), [0.2, 1.0], T.StopLoss(0.05))
    assert fills(result)[1:] == [(2, -2, 90, "stop_loss")]
