"""Markets with known answers. The benchmarks do the same at full size."""

import numpy as np
import pytest
import torch

from benchmarks import planted
from benchmarks.common import job
from benchmarks.learning import MARKET, gym, settings
from tests.helpers import random_bars
from tests.losses.parts import LOSSES, STOCK, market
from trl_trading import losses, transforms
from trl_trading.data import Planted
from trl_trading.data.synthetic import hourly_bars
from trl_trading.envs import AccountConfig, TradingEnv
from trl_trading.evaluation import Validation
from trl_trading.training import Trainer

# Ten times the usual signal. The fee then hardly matters, and the best rule is close to the sign.
STRONG = {"bars": 20_000, "strength": 0.01}


@pytest.mark.parametrize(
    "name",
    [*LOSSES, "sac:discrete", *(pytest.param(each, marks=pytest.mark.slow) for each in STOCK)],
)
@pytest.mark.slow_variants
def test_every_loss_learns_a_strong_signal(tmp_path, name):
    loss, _, discrete = name.partition(":")
    chosen = settings(loss, tmp_path, Planted(**STRONG).load(), 0.1, bool(discrete))
    data = [f"data.{key}={value}" for key, value in STRONG.items()]
    data.append("audit=false")  # a signal this strong looks like a leak
    frames = {"pathwise": 128_000, "a2c": 96_000}.get(loss, 64_000 if loss == "trpo" else 40_000)
    chosen += ["loss.lr=0.005", *["loss.max_kl=0.03"] * (loss == "trpo")]
    with job(*MARKET, *data, *chosen, f"frames={frames}", f"validate_every={frames}") as run:
        assert planted.score(run.trainer.run(), run.trainer.env, 0.01, 0.1, bars=2000) > 0.75


@pytest.mark.parametrize(("policy", "learns"), [("lstm", True), ("gru", True), ("mlp", False)])
@pytest.mark.slow
def test_only_memory_earns_a_signal_that_pays_later(policy, learns):
    # Knowing the signal earns 1% on one bar in six: a reward of 1/6 a step.
    blind = ("transforms.window.size=1", "transforms.account=null", "transforms.indicators=null")
    account = ("env.short=true", "env.fee=0", "env.num_envs=64", "policy.hidden=[32]")
    budget = ("loss.lr=0.005", "frames=64000", "validate_every=64000")
    with job("data=delayed", f"policy={policy}", *blind, *account, *budget) as run:
        share = 6 * Validation(run.trainer.env, run.task.periods.test)(run.trainer.run())["reward"]
    assert share > 0.8 if learns else abs(share) < 0.15


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["ppo", "pathwise"])
def test_on_noise_it_learns_to_trade_little(loss):
    # Trading at random turns over two thirds of equity a bar, and the planted optimum 0.16.
    with job("data=noise", "env.short=true", f"loss={loss}") as run:
        steps = run.trainer.env.rollout(100, run.trainer.run(), break_when_any_done=False)
    assert steps["action"].diff(dim=1).abs().mean() < 0.03


@pytest.mark.parametrize("objective", ["log_growth", "sharpe", "mean_variance"])
def test_pathwise_gradients_agree_with_finite_differences(objective):
    costs = {"fee": 0.002, "spread": 0.001, "impact": 0.05, "borrow_rate": 0.1, "leverage": 1.5}
    env = market(bars=random_bars(holes=True), **costs)
    algorithm = losses.Pathwise(
        objective=objective, risk_aversion=3.0 if objective == "mean_variance" else None
    )

    def utility(actions):
        env.set_seed(0)
        step, equity = env.reset(), []
        for action in actions:
            equity.append(step["equity"])
            step = env.step_mdp(env.step(step.set("action", action)))
        equity = torch.cat([*equity, step["equity"]], -1)
        return algorithm.utility(None, equity[:, 1:] / equity[:, :-1] - 1)

    generator = torch.Generator().manual_seed(0)
    actions = 1.6 * torch.rand(3, 4, 3, generator=generator, dtype=torch.float64) - 0.8
    assert torch.autograd.gradcheck(utility, actions.requires_grad_(), fast_mode=True)


@pytest.mark.slow
@pytest.mark.parametrize("aversion", [1.0, 3.0])
def test_pathwise_recovers_mertons_fraction(aversion):
    # A mean of 0.002 and a variance of 0.0025 give 0.8 over the risk aversion.
    noise = np.random.default_rng(0).normal(size=(20_000, 1))
    bars = hourly_bars(0.002 + 0.05 * (noise - noise.mean()) / noise.std(), 0 * noise)
    base = TradingEnv(bars, account=AccountConfig(fee=0, leverage=2), num_envs=2048)
    env = base.append_transform(transforms.AccountState()).append_transform(transforms.LogReturn())
    torch.manual_seed(0)
    options = {} if aversion == 1 else {"objective": "mean_variance", "risk_aversion": aversion}
    learner = losses.Pathwise(horizon=8, lr=0.01, **options).learner(env)
    policy = Trainer(learner, env, frames=4_000_000).run()
    held = env.rollout(5, policy)["action"][:, -1].mean().item()
    assert held == pytest.approx(0.8 / aversion, rel=0.1)


@pytest.mark.slow
def test_the_gym_benchmark_gives_the_return_of_an_episode(capsys):
    gym([("CartPole-v1", "ppo", 512)])
    # Each step pays 1. The pole falls after 8 steps at the soonest, and an episode ends after 500.
    assert 8 <= float(capsys.readouterr().out.splitlines()[-1].split("|")[3]) <= 500
