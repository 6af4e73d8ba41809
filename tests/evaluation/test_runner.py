"""One call of the ledger, one batched forward pass and steps bar by bar give the same numbers."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torchrl.envs import Compose

from tests.envs.test_properties import COSTS, RATES, markets, schemes, seeds, terms
from tests.helpers import account, random_bars
from trl_trading import envs, losses
from trl_trading import transforms as T
from trl_trading.collectors.base import Collector, OpenLoopCollector
from trl_trading.envs.rules import Rule
from trl_trading.envs.transformed import TransformedTradingEnv
from trl_trading.evaluation import evaluate, runner
from trl_trading.ledger import Ledger, Reason
from trl_trading.policies import GRU, LSTM, MLP, SharedMLP
from trl_trading.strategies.actions_file import ActionsFile
from trl_trading.utils import progress
from trl_trading.utils.parts import pure


def recorded(agent, env, trade):
    """The blotter after `trade`, and the number of calls of the ledger."""
    single, calls, run = envs.derive(env, record=True), [], Ledger.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Ledger, "run", lambda *given: calls.append(1) or run(*given))
        trade(single, agent)
    return single.base_env.blotter.track(), len(calls)


@settings(max_examples=40)
@given(markets, schemes, terms(COSTS | RATES), seeds, st.sampled_from([1, 3]))
@pytest.mark.slow
def test_an_actions_file_takes_one_call_and_equals_its_steps(
    tmp_path_factory, bars, scheme, terms, seed, every
):
    rules = [envs.MaxDrawdown(0.3)]
    env = account(bars, scheme=scheme, decide_every=every, rules=rules, **terms)
    torch.manual_seed(seed)
    table = pd.DataFrame(env.action_spec.rand((len(bars),))[:, 0], bars.times, bars.assets)
    path = tmp_path_factory.mktemp("actions") / "actions.csv"
    table.mask(torch.rand(table.shape).numpy() < 0.2).rename_axis("time").to_csv(path)
    agent = ActionsFile(path, env.base_env)
    (fast, calls), (slow, _) = (
        recorded(agent, env, each) for each in (runner.trade_episode, runner.run_episode)
    )
    assert calls == 1
    # With futures, each call turns collateral into cash and back, which can round the last digit.
    rtol = 1e-11 if terms.get("futures") else 0
    np.testing.assert_allclose(fast.equity, slow.equity, rtol=rtol)
    pd.testing.assert_frame_equal(fast.orders, slow.orders, check_exact=False, rtol=rtol, atol=rtol)


def open_loop(*more, encoder=MLP, **options):
    """An env whose policy reads only the market, and that policy."""
    base = account(random_bars(holes=True), fee=0.001, short=True, **options).base_env
    env = TransformedTradingEnv(base, Compose(T.ReturnWindow(3), T.Normalize(), *more))
    torch.manual_seed(0)
    policy = losses.PPO().learner(env, encoder).policy
    policy.actor.readout.weight.data *= 30
    return env, policy


@T.market_feature
def level(bars):
    return bars["close"] / 50


@pytest.mark.parametrize("every", [1, 4])
def test_a_policy_that_reads_no_account_takes_one_pass(every):
    env, policy = open_loop(level(), T.LogReturn(), decide_every=every)
    (fast, calls), (slow, steps) = (
        recorded(policy, env, each) for each in (runner.trade_episode, runner.run_episode)
    )
    assert (calls, steps) == (1, 116 // every) and len(fast.orders) > 50
    np.testing.assert_allclose(fast.equity, slow.equity, rtol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"scheme": envs.Shares(5)},
        {"lot_size": 1, "decide_every": 3, "rules": [envs.MaxDrawdown(0.1)]},
        {"scheme": envs.Brackets(), "encoder": GRU},
        {"scheme": envs.Signals(), "encoder": SharedMLP},
        {"scheme": envs.Positions(), "leverage": 2},
        {"scheme": envs.Risk(volatility_bars=5), "encoder": LSTM, "futures": True},
        {"encoder": lambda specs: MLP(specs, (1500, 1500))},  # wide enough for oneDNN
    ],
)
def test_a_traced_decision_equals_the_steps_to_the_bit(options):
    env, policy = open_loop(T.AccountState(), level(), T.LogReturn(), **options)
    (fast, calls), (slow, _) = (
        recorded(policy, env, each) for each in (runner.trade_episode, runner.run_episode)
    )
    assert calls == 1 and len(fast.orders) > 5
    np.testing.assert_allclose(fast.equity, slow.equity, rtol=1e-12 * ("futures" in options))
    assert fast.orders["reason"].equals(slow.orders["reason"])


class Halved(envs.Weights):
    def orders(self, action, state):
        return super().orders(action / 2, state)


class Counted(T.LogReturn):
    def reward(self, before, after):
        self.calls = getattr(self, "calls", 0) + 1
        return super().reward(before, after)


class Noisy(T.ReturnWindow):
    def observe(self, tensordict):
        return super().observe(tensordict) + tensordict["position"].sum().float()


@pure
class Peeking(T.AccountState):
    def observe(self, tensordict):
        return super().observe(tensordict) * (2 if self.env.state.position.any() else 1)


class Centred(MLP):
    def forward(self, tensordict):
        features = super().forward(tensordict)
        return features - features.mean(0)  # in one batch, that would see later bars


class Never(Rule):
    reason = Reason.DRAWDOWN

    def ends(self, state):
        return state.equity < 0


@pytest.mark.parametrize(
    ("more", "options"),
    [
        ([T.AccountHistory()], {}),
        ([T.TurnoverCap()], {}),
        ([Counted()], {}),
        ([Noisy(3, "noisy")], {}),
        ([], {"scheme": Halved()}),
        ([], {"encoder": Centred}),
        ([], {"rules": [Never()]}),
        ([Peeking()], {}),
    ],
)
def test_no_fast_path_skips_a_part_that_needs_its_steps(more, options):
    env, policy = open_loop(*more, **options)
    assert recorded(policy, env, runner.trade_episode)[1] == 116


def test_a_rule_of_ones_own_ends_the_account_between_decisions():
    class OnBar(Rule):
        reason = Reason.PROFIT_TARGET

        def ends(self, state):
            return (state.bar == 2)[:, None]

    env = account(random_bars(assets=1), rules=[OnBar()], decide_every=5)
    result = evaluate(lambda step: step.set("action", torch.ones(1, 1) / 2), env)
    assert result.trades["reason"].tolist() == ["order", "profit_target"]
    assert result.trades["time"].tolist() == env.bars.times[[1, 3]].tolist()


@pytest.mark.parametrize("terms", [{}, {"decide_every": 2}, {"leverage": 60}])
@pytest.mark.slow_variants
def test_pathwise_gets_the_same_rollout_and_gradient_from_one_call(terms):
    def collect(make):
        env, _ = open_loop(T.LogReturn(), num_envs=5, **terms)
        env = envs.derive(env, episodes=envs.RandomEpisodes(episode_bars=14))
        torch.manual_seed(0)
        policy = losses.Pathwise().learner(env).policy
        policy.actor.readout.weight.data *= 30
        collector = make(env, policy, 10)
        steps = [collector.collect() for _ in range(3)][-1]
        steps["next", "reward"].sum().backward()
        read = steps.select("bar", "equity", *(("next", k) for k in ("equity", "reward", "done")))
        return read.detach().to_dict(), policy.actor.readout.weight.grad

    (fast, gradient), (slow, expected) = collect(OpenLoopCollector.of), collect(Collector)
    assert_close(fast, slow, rtol=1e-3, atol=1e-3)
    assert_close(gradient, expected, rtol=1e-3, atol=1e-3 * float(expected.abs().max()))
    assert fast["next"]["done"].any()


def test_a_long_backtest_shows_its_progress(monkeypatch):
    monkeypatch.setattr("trl_trading.utils.progress._LONG", 100)
    shown = []

    def bar(label, total, unit):
        shown.append((label, total))
        return nullcontext(lambda done, remark: shown.append(done))

    env, policy = open_loop(T.AccountState())
    with progress.showing(SimpleNamespace(bar=bar, say=print)):
        evaluate(policy, env)
    assert shown == [("Back-test", 116), 0, 116]
