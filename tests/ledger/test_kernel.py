"""What the kernel promises beside the market model, which `tests/envs` holds to an oracle."""

import pytest
import torch
from torch.testing import assert_close

import trl_trading as tt
from tests.envs.plain_account import PlainAccount
from tests.helpers import account, random_bars
from trl_trading.envs import Orders, Shares
from trl_trading.errors import UserError
from trl_trading.ledger import tensors
from trl_trading.utils.process import isolated


def test_threads_change_no_bit_of_a_result_or_a_gradient(monkeypatch):
    monkeypatch.setattr(tensors, "_POSITIONS_PER_THREAD", 1)
    env = account(random_bars(), num_envs=21, short=True, spread=0.001).base_env
    env.reset()

    def result(threads):
        with isolated(0, threads):
            weights = torch.randn(20, 21, 3, requires_grad=True)
            state, _ = env.ledger.run(env.state, env.scheme.targets(weights, None, None), 20)
            state.equity.sum().backward()
        return state, weights.grad

    pools = tensors._pool.cache_info()
    assert_close(result(3), result(1), rtol=0, atol=0)
    assert tensors._pool.cache_info() != pools


def test_many_orders_are_served_from_the_largest_down():
    bars = tt.make_env(tt.compose("data=noise", "data.bars=200", "data.num_assets=70")).bars
    env = account(bars, scheme=Shares(5), fee=0.001, cash=5000).base_env
    plain, none = PlainAccount(bars, env.account, whole_shares=True), [0] * 70
    env.reset()
    torch.manual_seed(0)
    for _ in range(3):
        orders = env.orders(env.rand_action())
        plain.advance(orders.quantity[0].tolist(), none, none)
        assert env.trade(orders).position[0].tolist() == plain.held
    assert 0 < plain.cash < 200


@pytest.mark.parametrize("bar", [-1, 119, 10**9])
def test_an_account_outside_the_bars_is_refused(bar):
    env = account(random_bars()).base_env
    env.reset()
    env.adopt(env.state._replace(bar=torch.tensor([bar]), end=torch.tensor([bar + 5])))
    with pytest.raises(UserError, match="within the bars"):
        env.trade(None)


@pytest.mark.parametrize(
    "orders",
    [torch.ones(3), torch.ones(3, 2, dtype=torch.int64).T, torch.ones(2, 6)[:, ::2].half()],
)
def test_orders_of_any_type_and_layout_fill_alike(orders):
    env = account(random_bars(), num_envs=2).base_env
    env.reset()
    assert env.trade(Orders(orders)).position.tolist() == [[1, 1, 1]] * 2


def test_a_bar_with_more_events_than_the_tape_holds_is_an_error(monkeypatch):
    monkeypatch.setattr(tensors.types, "MAX_EVENTS", 2)  # a decision, a trade and interest are 3
    env = account(random_bars(), cash_rate=0.05).base_env
    env.reset()
    weights = torch.full((1, 3), 0.2, requires_grad=True)
    state, _ = env.ledger.step(env.state, env.scheme.targets(weights, None, None))
    with pytest.raises(RuntimeError, match="more events than the tape holds"):
        state.equity.sum().backward()
