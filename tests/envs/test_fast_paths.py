"""Each shorter way through a step gives what the plain one does."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torchrl.envs import Compose, StepCounter, TransformedEnv, check_env_specs

import trl_trading as tt
from tests.helpers import account, random_bars
from trl_trading import envs, losses
from trl_trading import transforms as T
from trl_trading.envs.account import Orders
from trl_trading.envs.transformed import TransformedTradingEnv

PLAIN = {
    "fee": st.sampled_from([0, 0.001, 0.02, {"A": 0.01, "default": 0.002}]),
    "sell_fee": st.sampled_from([None, 0.005]),
    "lot_size": st.sampled_from([None, 0.25, 2]),
    "multiplier": st.sampled_from([1, 2]),
    "fill": st.sampled_from(["next_open", "close"]),
    "decide_every": st.integers(1, 2),
    "scheme": st.sampled_from([envs.Weights(), envs.Shares(15), envs.Positions(), envs.Signals()]),
    "rules": st.sampled_from([(), (envs.MaxDrawdown(0.05),), (envs.MaxTurbulence(3, 5),)]),
}


def traded(bars, seed, terms, fused):
    env = account(bars, num_envs=5, **terms).base_env.replace(record=True)
    assert env.is_fused
    if not fused:
        env._simulator.plain = None
    torch.manual_seed(seed)
    env.reset()
    states = [env.trade(env.orders(env.rand_action())) for _ in range(10)]
    return states, [env.blotter.track(each).orders for each in range(5)]


def assert_fused_equals_general(bars, seed, terms):
    (states, logs), (expected, general) = (traded(bars, seed, terms, f) for f in (True, False))
    assert_close(states, expected, rtol=1e-9, atol=1e-9)
    for log, wanted in zip(logs, general, strict=True):
        numbers = ["quantity", "price", "cost", "ordered", "value"]
        assert log.drop(columns=numbers).equals(wanted.drop(columns=numbers))
        assert log[numbers].to_numpy() == pytest.approx(wanted[numbers].to_numpy(), abs=1e-8)


@settings(max_examples=60)
@given(st.integers(0, 10_000), st.integers(2, 8), st.booleans(), st.fixed_dictionaries(PLAIN))
def test_the_fused_loop_equals_the_ledger(seed, assets, holes, terms):
    assert_fused_equals_general(
        random_bars(seed=seed, bars=24, assets=assets, holes=holes), seed, terms
    )


def test_so_it_does_where_there_are_enough_assets_to_sort():
    config = tt.compose("data=noise", "data.bars=200", "data.num_assets=70")
    terms = {"scheme": envs.Shares(5), "fee": 0.001, "cash": 5000}
    assert_fused_equals_general(tt.make_env(config).bars, 0, terms)


def test_the_fused_loop_sees_ruin():
    bars = tt.load_bars(random_bars(assets=1).to_frame().head(3).assign(close=[50, 50, 1e-12]))
    env = account(bars, fill="close").base_env
    env.reset()
    assert not env.trade(Orders(torch.full((1, 1), 20.0, dtype=torch.float64))).halted
    env.adopt(env.state._replace(cash=0 * env.state.cash))
    assert env.trade(None).halted


ENDS_EARLY = (envs.MaxDrawdown(0.03),)


def pipeline(kind, device="cpu", rules=ENDS_EARLY, **terms):
    base = envs.TradingEnv(
        random_bars(holes=True),
        account=envs.AccountConfig(**terms),
        rules=rules,
        episodes=envs.RandomEpisodes(episode_bars=7),
        num_envs=4,
        device=device,
    )
    seen = (T.ReturnWindow(3), T.AccountState(), T.AccountHistory(3), T.Feedback())
    return kind(base, Compose(*seen, T.DifferentialSharpe(), T.TurnoverCap(0.5)))


@pytest.mark.parametrize("foreign", [False, True])
def test_the_lean_env_steps_and_resets_as_torchrls_does(foreign):
    def steps(kind):
        env = pipeline(kind)
        step = env.reset()
        env.step(env.rand_action(step.copy()))
        if foreign:  # added after a step, so the lean env has to notice
            env.append_transform(StepCounter(3))
        torch.manual_seed(0)
        step = env.reset()
        for _ in range(30):
            done, step = env.step_and_maybe_reset(env.rand_action(step))
            yield done.to_dict(), step.to_dict()

    lean = list(steps(TransformedTradingEnv))
    assert_close(lean, list(steps(TransformedEnv)), rtol=0, atol=0)
    assert any(0 < done["next"]["done"].sum() < 4 for done, _ in lean)
    check_env_specs(pipeline(TransformedTradingEnv))


COSTLY = {"short": True, "leverage": 2, "spread": 0.001, "cash_rate": 0.02, "borrow_rate": 0.1}


@pytest.mark.parametrize(
    ("scheme", "terms"), [(envs.Weights(), COSTLY), (envs.Shares(15), {}), (envs.Brackets(), {})]
)
def test_a_bar_compiles_as_one_graph(scheme, terms):
    eager, compiled = (
        account(random_bars(holes=True), scheme=scheme, num_envs=6, fee=0.001, **terms).base_env
        for _ in range(2)
    )
    torch.compiler.reset()
    compiled.compile_ledger(fullgraph=True, backend="eager")
    eager.reset(), compiled.reset()
    for _ in range(12):
        orders = eager.orders(eager.rand_action())
        assert_close(compiled.trade(orders), eager.trade(orders), rtol=1e-9, atol=1e-9)
    torch.compiler.reset()


@pytest.mark.parametrize("loss", [losses.PPO, losses.SAC])
def test_a_step_reads_no_value_and_stays_on_its_device(loss):
    """On the meta device, reading a value or mixing in a CPU tensor is an error."""
    policy = loss().learner(pipeline(TransformedTradingEnv, rules=())).policy.to("meta")
    # TorchRL itself reads values as it builds specs and resets.
    with patch("torch.allclose", return_value=False), patch("torch.Tensor.any", return_value=False):
        env = pipeline(TransformedTradingEnv, "meta", rules=(), spread=0.001)
        step = env.reset()
    for _ in range(3):
        done, step = env.step_and_maybe_reset(policy(step))
    assert {value.device.type for value in done.values(True, True)} == {"meta"}
