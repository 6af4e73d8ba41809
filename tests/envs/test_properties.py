"""What holds for any prices, actions, scheme and costs."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.envs.plain_account import PlainAccount
from tests.helpers import account, bars_of, random_bars, trade, with_desk_data
from trl_trading.envs import (
    Brackets,
    Positions,
    Risk,
    Shares,
    Signals,
    Weights,
)
from trl_trading.envs.rules import MaxDrawdown, ProfitTarget
from trl_trading.transforms import ExposureLimits, VolatilityScaling

BARS, RISK = 24, Risk(volatility_bars=3, position_volatility=2)
seeds = st.integers(0, 10_000)
schemes = st.sampled_from(
    [Weights(), Shares(max_shares=15), Positions(), Signals(), Signals(stake=7), Brackets(), RISK]
)
markets = st.builds(
    random_bars,
    seed=seeds,
    bars=st.just(BARS),
    assets=st.integers(2, 4),
    volatility=st.sampled_from([0.01, 0.1, 0.4]),
    holes=st.booleans(),
    freq=st.just("B"),
).flatmap(lambda bars: st.sampled_from([with_desk_data(bars, u) for u in (False, True)]))
COSTS = {
    "fee": [0.001, 0.02],
    "sell_fee": [0.005],
    "min_fee": [1.5],
    "spread": [0.004, "extra"],
    "impact": [0.05],
    "max_volume_share": [0.003],
    "lot_size": [0.25, 2],
    "multiplier": [2],
    "min_trade": [20],
    "no_trade_band": [0.03],
    "fill": ["close"],
    "short": [True],
    "delist_after": [3],
    "delist_haircut": [0.2],
}
RATES = {"cash_rate": [0.05, "rate"], "funding_rate": [0.0002, -0.0002], "leverage": [3, 10]}
RATES["futures"] = [True]


@st.composite
def terms(draw, options):
    chosen = {name: draw(st.sampled_from([*choices, None])) for name, choices in options.items()}
    chosen = {name: value for name, value in chosen.items() if value is not None}
    if "leverage" in chosen:
        chosen |= {"loan_rate": 0.08, "maintenance_margin": draw(st.sampled_from([0, 0.05]))}
    if "short" in chosen and "cash_rate" in chosen:
        chosen |= {"borrow_rate": 0.1, "short_rate": draw(st.sampled_from([0, 0.04, "rate"]))}
    if "futures" in chosen:
        chosen |= {"loan_rate": 0, "borrow_rate": 0, "short_rate": 0, "roll_cost": 0.3}
    return chosen


def episode(env, actions):
    """The steps of `[time, accounts, assets]` actions, on to the last bar whatever happens."""
    step = env.reset()
    for action in actions:
        step = env.step(step.set("action", action))
        yield step
        step = env.step_mdp(step)


def random_actions(env, seed):
    torch.manual_seed(seed)
    return env.action_spec.rand((BARS - 1,))


LIMITS = st.fixed_dictionaries(
    {
        "limit_offset": st.sampled_from([0, 0.003, 0.02]),
        "maker_fee": st.sampled_from([None, -0.001]),
    }
).map(lambda chosen: chosen | {"order_type": "limit", "fill": "next_open"})


@settings(max_examples=200)
@given(markets, schemes, terms(COSTS | RATES), seeds)
def test_the_ledger_agrees_with_a_plain_account(bars, scheme, terms, seed):
    assert_agrees(bars, scheme, terms, seed)


@settings(max_examples=100)
@given(markets, schemes, terms(COSTS | RATES), LIMITS, seeds)
def test_limit_orders_agree_with_a_plain_account(bars, scheme, terms, limits, seed):
    assert_agrees(bars, scheme, terms | limits, seed)


def assert_agrees(bars, scheme, terms, seed):
    env = account(bars, scheme=scheme, **terms).base_env
    plain = PlainAccount(bars, env.account, scheme.whole_shares)
    env.reset()
    for action in random_actions(env, seed):
        orders = env.scheme.orders(action, env.state)
        none = torch.zeros_like(action)
        stop, take = (none if each is None else each for each in orders[2:4])
        closes = (orders.quantity == -env.state.position)[0].tolist()
        asked = zip(orders.quantity[0].tolist(), plain.held, closes, strict=True)
        plain.advance([-h if c else q for q, h, c in asked], stop[0].tolist(), take[0].tolist())
        state = env.trade(orders)
        assert state.position[0].tolist() == pytest.approx(plain.held, rel=1e-6, abs=1e-6)
        assert state.equity.item() == pytest.approx(plain.equity(plain.mark), rel=1e-6, abs=1e-5)
        assert state.cash.item() == pytest.approx(plain.cash, rel=1e-6, abs=1e-5)


@settings(max_examples=60)
@given(markets, terms(COSTS | RATES), seeds, st.sampled_from([0.1, 0.9]), st.sampled_from([0.1, 9]))
def test_accounts_with_rules_size_their_orders_as_plain_accounts(bars, terms, seed, fall, target):
    # Nine accounts fill one set of lanes and start another. Weights are on the grid that lots use.
    rules, scheme = [MaxDrawdown(fall), ProfitTarget(target)], Weights(0.5, 0.9)
    env = account(bars, scheme=scheme, rules=rules, num_envs=9, **terms).base_env
    plains = [PlainAccount(bars, env.account, False, fall, target) for _ in range(9)]
    actions = np.random.default_rng(seed).uniform(-0.7, 0.7, (BARS - 1, *env.action_spec.shape))
    none = [0] * len(bars.assets)
    for step in episode(env, torch.tensor(actions.round(6))):
        for plain, weights, after in zip(
            plains, step["action"].tolist(), step["next"], strict=True
        ):
            plain.advance(none if plain.ruined else plain.orders_for(weights, 0.5, 0.9), none, none)
            assert after["position"].tolist() == pytest.approx(plain.held, rel=1e-6, abs=1e-6)
            assert after["cash"].item() == pytest.approx(plain.cash, rel=1e-6, abs=1e-5)
            assert after["terminated"].item() == plain.ruined


@given(markets, schemes, terms(COSTS | RATES), seeds, st.sampled_from([1, "1w"]), st.booleans())
def test_the_lines_of_a_result_add_up(bars, scheme, terms, seed, every, limited):
    options = {"scheme": scheme, "decide_every": every, **terms}
    overlays = [ExposureLimits(0.2, 0.3, {"sector": 0.1}), VolatilityScaling(0.5, 3)] * limited
    actions = random_actions(account(bars, **options), seed)[:, 0].tolist()
    result = trade(bars, actions, *overlays, **options)
    last, trades, own = bars["close"].ffill().iloc[-1], result.trades, result.metrics.T["agent"]
    moves = (trades["quantity"] * (trades["asset"].map(last).astype(float) - trades["price"])).sum()
    assert own["price_gain"] == pytest.approx(moves * terms.get("multiplier", 1), abs=1e-6)
    lines = own["price_gain"] - own[["costs", "roll_costs"]].sum()
    lines += own[["interest", "borrow", "funding"]].sum()
    assert result.equity["agent"].iloc[-1] == pytest.approx(1000 + lines, abs=1e-6)
    assert (trades["cost"] >= 0).all() and own["costs"] == pytest.approx(trades["cost"].sum())


@given(markets, schemes, terms(COSTS), seeds)
def test_cash_is_never_negative_without_leverage(bars, scheme, terms, seed):
    env = account(bars, scheme=scheme, num_envs=16, **terms)
    # An exit by force can cost more than the account has, for a short or at a minimum fee.
    forced = (scheme.brackets or "delist_after" in terms) and {"short", "min_fee"} & set(terms)
    for step in episode(env, random_actions(env, seed)):
        after = step["next"]
        if not forced:
            assert (after["cash"][~after["terminated"]] >= -1e-7).all()
        assert terms.get("short") or (after["position"] >= 0).all()


@given(schemes, terms(COSTS | {"leverage": [3]}), seeds)
def test_trading_at_a_flat_price_always_loses(scheme, terms, seed):
    flat = dict.fromkeys(("open", "high", "low"), [20.0] * BARS)
    bars = bars_of([20.0] * BARS, volume=[5000] * BARS, extra=[0.001] * BARS, **flat)
    env = account(bars, scheme=scheme, num_envs=8, **{"fee": 0.001, **terms})
    for step in episode(env, random_actions(env, seed)):
        change = step["next", "equity"] - step["equity"]
        assert (change[step["next", "position"] != step["position"]] < 0).all()
        assert (change <= 0).all()


@given(markets, schemes, terms(COSTS | RATES), seeds, st.sampled_from([1, 4]))
def test_a_batch_equals_its_accounts_run_alone(bars, scheme, terms, seed, every):
    def run(actions):
        env = account(bars, scheme=scheme, num_envs=actions.shape[1], decide_every=every, **terms)
        return torch.stack([s["next", "equity"] for s in episode(env, actions[::every])])

    actions = random_actions(account(bars, scheme=scheme, num_envs=3, **terms), seed)
    alone = torch.cat([run(actions[:, [index]]) for index in range(3)], 1)
    np.testing.assert_array_equal(run(actions), alone)
