"""Members, refits and the selection rules."""

import signal

import pandas as pd
import pytest
import torch
from tensordict import TensorDict

import trl_trading as tt
from tests.helpers import random_bars, random_frame
from tests.losses.parts import market, settings, trainer
from tests.runs.test_resume import RUNNING, outcome
from trl_trading.runs.ensemble import EnsembleTrainer

SMALL = (*settings("pathwise"), "frames=128", "validate_every=64", "audit=false")
LEARNS = ("data=planted", "data.bars=2000", "env.short=true", "loss=pathwise", "audit=false")
LEARNS = (*LEARNS, "transforms.window=null", "transforms.indicators=null", "policy.hidden=[8]")
LEARNS = (*LEARNS, "env.num_envs=64", "frames=20480", "validate_every=20480", "loss.lr=0.02")


def trained(folder, *overrides, **options):
    return tt.train(tt.compose(*overrides, f"out={folder}"), quiet=True, **options)


def same_weights(one, other):
    return all(map(torch.equal, one.state_dict().values(), other.state_dict().values()))


@pytest.mark.slow
def test_members_trade_the_mean_action_of_as_many_seeds(tmp_path):
    run = trained(tmp_path / "both", *SMALL, "selection=best", "members=2", "seed=3")
    alone = [trained(tmp_path / f"{s}", *SMALL, "selection=best", f"seed={s}") for s in (6, 7)]
    step = tt.make_env(run).reset()
    first, second = (each.policy(step.clone())["action"] for each in alone)
    assert not first.equal(second)
    torch.testing.assert_close(run.policy(step)["action"], (first + second) / 2)
    curve = pd.read_csv(run.path / "curve.csv")
    assert curve[["member", "frames"]].to_numpy().tolist() == [
        [1, 64],
        [1, 128],
        [2, 192],
        [2, 256],
    ]


@pytest.mark.slow
def test_a_refit_learns_from_the_validation_bars_and_from_no_later_one(tmp_path):
    chosen = [*(each for each in SMALL if not each.startswith("data")), "selection=last"]

    def policies(name, changed):
        table = random_frame(bars=100, assets=1)
        table.loc[changed, ["open", "high", "low", "close"]] *= 1.02
        run = trained(tmp_path / name, *chosen, "refit=true", bars=table)
        return tt.load_policy(run.path / "before_refit"), run.policy

    plain, valid, test = policies("a", []), policies("b", [65, 72]), policies("c", [80, 90])
    assert same_weights(plain[0], valid[0]) and not same_weights(plain[1], valid[1])
    assert same_weights(plain[1], test[1])
    once = trained(tmp_path / "once", *chosen, bars=random_frame(bars=100, assets=1)).path
    saved = [(each / "valid" / "equity.csv").read_text() for each in (once, tmp_path / "a")]
    assert saved[0] == saved[1]


@pytest.mark.filterwarnings("ignore:.*VecNorm")
@pytest.mark.parametrize(
    "chosen",
    [
        "selection=last",
        pytest.param(f"selection=best {RUNNING}", marks=pytest.mark.slow),
        pytest.param("policy=gru", marks=pytest.mark.slow),
    ],
)
def test_a_run_that_is_stopped_in_a_refit_resumes_bit_for_bit(tmp_path, monkeypatch, chosen):
    chosen = (*SMALL, "members=2", "refit=true", *chosen.split())
    whole, rounds = trained(tmp_path / "whole", *chosen).path, EnsembleTrainer.rounds

    def stopping(fits):
        for row in rounds(fits):
            if len(fits.earlier) == fits.count - 1:
                signal.raise_signal(signal.SIGINT)
            yield row

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(EnsembleTrainer, "rounds", stopping)
        trained(tmp_path / "cut", *chosen)
    with pytest.raises(tt.UserError, match="frames cannot change"):
        tt.resume(tmp_path / "cut", "frames=999", quiet=True)
    assert outcome(tt.resume(tmp_path / "cut", quiet=True).path) == outcome(whole)


@pytest.mark.parametrize(
    ("speed", "held", "expected"),
    [(0.25, [0.2, 0.0], [0.3, 0.1]), (0.25, [0.0, 0.0], [0.6, 0.4]), (0.0, [0.2, 0.0], [0, 0])],
)
def test_a_slowed_policy_goes_part_of_the_way(speed, held, expected):
    policy = trainer(market(bars=random_bars(assets=2)), "pathwise").learner.policy
    policy.speed, policy.leverage = speed, 2.0
    policy.actor.forward = lambda step: step.set("action", torch.tensor([[0.6, 0.4]]))
    account = torch.tensor(held)[None, :, None] / 2
    step = TensorDict(account=account, tradable=torch.ones(1, 2, dtype=torch.bool), batch_size=[1])
    assert policy(step)["action"][0].tolist() == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("selection", "strength", "speed"),
    [
        ("null", 0.004, 1),
        ("null", 0, 2 / 8766),  # twice a year, on hourly bars
        ("profitable", 0.004, 1),
        ("profitable", 0, 0),
    ],
)
def test_a_policy_trades_at_full_speed_only_where_there_is_a_signal(
    cli, selection, strength, speed
):
    said = cli("train", *LEARNS, f"data.strength={strength}", f"selection={selection}", "out=run")
    run = tt.Run("run")
    assert run.policy.speed == pytest.approx(speed, rel=0.01)
    assert ("selection=" in said) == (speed < 1)
    turnover = tt.load_result("run/test").metrics.loc["agent", "turnover"]
    assert turnover > 500 if speed == 1 else turnover < 30


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("members=2 loss=ppo env=positions", "discrete ones have no average"),
        ("env=gym env.id=Pendulum-v1 refit=true", "a trading env alone"),
        ("selection=profitable env=shares", "an action of 0 is cash"),
        ("selection=significant env.fee=0", "needs trading costs"),
        ("selection=significant transforms.account=null", "sees transforms.account"),
        ("loss=pathwise loss.worst_window=0.5", "needs loss.objective=sharpe"),
        ("loss=pathwise loss.volatility=0.1", "goes with loss.objective=sharpe"),
    ],
)
def test_what_cannot_work_is_refused(cli, overrides, message):
    data = () if "gym" in overrides else ("data=planted", "data.bars=400")
    assert message in cli("train", *data, *overrides.split(), status=2)
