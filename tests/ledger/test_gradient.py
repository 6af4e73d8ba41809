"""The backward pass, against finite differences of the forward pass."""

import pytest
import torch
from torch.autograd import gradcheck

from tests.helpers import account, random_bars, with_desk_data
from trl_trading.envs import FlattenAt, MaxDrawdown
from trl_trading.envs.blotter import reason_names
from trl_trading.envs.trading import Needs
from trl_trading.ledger import Kind, Targets, size_orders

BARS, ACCOUNTS, ASSETS = 9, 2, 3
SHORT = {"short": True, "borrow_rate": 0.3, "cash_rate": 0.2}
LEVERED = {"leverage": 4, "loan_rate": 0.3, "maintenance_margin": 0.2}
COSTS = {"fee": 0.004, "sell_fee": 0.007, "spread": "extra"}
FUTURES = {"futures": True, "short": True, "cash_rate": 0.4, "roll_cost": 0.9}
IMPACT = {"impact": 0.3, "min_fee": 1.5}
# The terms, and the reasons that show that the case has reached the branches that it is for.
CASES = {
    "buying power": (COSTS, "cash weight_limit no_short"),
    "at the close": (COSTS | {"fill": "close", "funding_rate": 0.001}, "cash"),
    "impact": (COSTS | IMPACT, "cash"),
    "volume cap": (COSTS | {"max_volume_share": 0.002}, "volume"),
    "minimums": ({"min_trade": 60, "no_trade_band": 0.08}, "min_trade no_trade_band"),
    "shorts": (COSTS | SHORT, "leverage"),
    "covering": (COSTS | SHORT | {"holdings": {"A": -15, "B": 20}, "cash": 100}, "leverage"),
    "margin calls": (COSTS | SHORT | LEVERED, "leverage liquidation"),
    "gaps": (COSTS | {"holes": True, "delist_after": 3, "delist_haircut": 0.2}, "delisted"),
    "futures": (COSTS | FUTURES | {"leverage": 4, "maintenance_margin": 0.2}, "liquidation"),
    "short rate": (COSTS | SHORT | {"short_rate": 0.4}, "leverage"),
    "universe": (COSTS | {"universe": True}, "universe"),
    "drawdown": (COSTS | {"rules": [MaxDrawdown(0.05)]}, "drawdown"),
    "day end": (COSTS | {"freq": "6h", "rules": [FlattenAt("12:00")]}, "day_end"),
    "every third bar": (COSTS | SHORT | {"decide_every": 3}, "order"),
    "stops": (COSTS | SHORT | {"stops": 0.08}, "stop_loss take_profit"),
    "everything": (
        COSTS | IMPACT | SHORT | LEVERED | {"stops": 0.12, "max_volume_share": 0.02},
        "stop_loss take_profit liquidation leverage volume",
    ),
}


def case(terms, seed):
    terms = dict(terms)
    market = {name: terms.pop(name) for name in ("holes", "freq") if name in terms}
    stops = terms.pop("stops", None)
    bars = random_bars(seed=seed, bars=BARS + 1, volatility=0.08, **market)
    bars = with_desk_data(bars, terms.pop("universe", False))
    env = account(bars, num_envs=ACCOUNTS, **terms).base_env.replace(record=True)
    env.provide(Needs(stops=stops is not None))
    env.reset()
    torch.manual_seed(seed)
    shape, leverage = (BARS // env.decide_every, ACCOUNTS, ASSETS), env.account.leverage
    draws = torch.rand(3, *shape, dtype=torch.float64)
    weights = (draws[0] * 1.4 - (0.7 if env.account.short else 0.3)) * leverage
    levels = [] if stops is None else list(stops * (0.5 + draws[1:]))
    return env, [each.requires_grad_() for each in (weights, *levels)]


def outcome(state):
    held = () if state.entry is None else (state.entry * state.position, state.stop, state.take)
    return state.cash, state.equity, state.peak, state.position, *held


def targets_of(env, weights, levels):
    targets = env.scheme.targets(weights, env.state.tradable, env.state.bar)
    return targets._replace(**dict(zip(("stop", "take"), levels, strict=False)))


@pytest.mark.parametrize("name", CASES)
def test_a_run_has_the_gradient_of_its_forward_pass(name):
    terms, expected = CASES[name]
    reasons = set()
    for seed in range(3):
        env, inputs = case(terms, seed)

        def run(weights, *levels, env=env):
            targets = targets_of(env, weights, levels)
            state, history = env.ledger.run(env.state, targets, BARS, env.decide_every, True)
            reasons.update(reason_names(history.fills[:, 4].astype(int)))
            return history.equity, history.cash, history.position, *outcome(state)

        assert gradcheck(run, inputs, eps=1e-7, atol=1e-4, rtol=1e-4)
    assert reasons >= set(expected.split())


@pytest.mark.parametrize("name", ["buying power", "gaps", "everything"])
def test_steps_pass_the_gradient_on_through_the_state(name):
    env, inputs = case(CASES[name][0], 1)

    def steps(weights, *levels):
        state = env.state
        for bar in range(BARS):
            targets = targets_of(env, weights[bar], [each[bar] for each in levels])
            quantity, _ = size_orders(targets, state)  # as under an overlay
            orders = Targets(quantity, Kind.UNITS, None, targets.stop, targets.take)
            state, _ = env.ledger.step(state, orders)
        return outcome(state)

    assert gradcheck(steps, inputs, eps=1e-7, atol=1e-4, rtol=1e-4)


def test_the_gradient_of_one_purchase_can_be_checked_on_paper():
    # A weight w of 1,000 buys 1000 w / p0 units at p0 for a fee of 1%, and is marked at p1.
    # Equity is 1000 + 1000 w (p1 / p0 - 1 - 0.01).
    bars = random_bars(assets=1, bars=2)
    env = account(bars, fee=0.01, fill="close").base_env
    env.reset()
    weight = torch.full((1, 1), 0.5, requires_grad=True)
    env.trade(env.scheme.targets(weight, env.state.tradable, env.state.bar)).equity.backward()
    first, second = bars["close"]["A"]
    assert weight.grad.item() == pytest.approx(1000 * (second / first - 1.01))
