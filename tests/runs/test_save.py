"""A run folder from any `TensorDictModule`."""

import json
import pickle
from functools import partial

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from tensordict.nn import TensorDictModule
from torch.testing import assert_close
from torchrl import envs as E
from torchrl.modules import GRUModule

import trl_trading as tt
from tests import own_parts, stock
from tests.helpers import python, random_bars
from trl_trading import envs, losses, policies
from trl_trading import transforms as T
from trl_trading.data import Period, split
from trl_trading.evaluation import evaluate
from trl_trading.evaluation.runner import run_episode

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torchrl")


def ours(env):
    policy = losses.PPO().learner(env, partial(policies.GRU, hidden=(5,))).policy
    policy.actor.readout.weight.data *= 30
    return policy


ACTORS = {
    "gaussian": (stock.gaussian,),
    "deterministic": (stock.deterministic,),
    "lstm": (stock.recurrent,),
    "gru": (partial(stock.recurrent, kind=GRUModule),),
    "greedy": (stock.greedy, "env=positions", "data.num_assets=1"),
    "chooser": (stock.chooser, "env=positions"),
    "ours": (ours,),
}


def saved(folder, name):
    make, *overrides = ACTORS[name]
    env = stock.flat_env("data.bars=200", *overrides)
    actor = make(env)
    return tt.save_run(actor, env, folder), evaluate(actor, env, split(env.bars).test)


@pytest.mark.parametrize("name", ACTORS)
@pytest.mark.slow_variants
def test_a_saved_module_trades_as_it_did_and_loads_without_a_pickle(tmp_path, monkeypatch, name):
    run, expected = saved(tmp_path / "run", name)
    for loader in (torch, "load"), (pickle, "load"), (pickle, "Unpickler"):
        monkeypatch.delattr(*loader)
    assert len(expected.trades) > 3 and (run.path / "report.html").is_file()
    for result in tt.backtest(run.path), tt.load_result(run):
        np.testing.assert_allclose(result.equity, expected.equity, rtol=1e-6)
    monkeypatch.undo()
    account = tt.paper(run, tmp_path / "paper.db", f"start={expected.equity.index[0]}")
    np.testing.assert_allclose(account.result.equity, expected.equity, rtol=1e-6)


@pytest.mark.slow
def test_every_command_takes_it_in_a_new_process(tmp_path):
    (run, expected), _ = (saved(tmp_path / "runs" / name, name) for name in ("lstm", "gaussian"))
    start = expected.equity.index[0]
    commands = [
        ["backtest", "run=runs/lstm", "out=again"],
        ["compare", "runs=runs", "out=compared"],
        ["orders", "run=runs/lstm", "out=orders"],
        ["paper", "run=runs/lstm", "account=paper.db", f"start={start}", "out=paper"],
        ["export", "run=runs/lstm", "out=exported"],
    ]
    script = f"from trl_trading.cli.main import main; assert not any(map(main, {commands}))"
    python("-c", script, cwd=tmp_path)
    for folder in "again", "paper":
        np.testing.assert_allclose(
            tt.load_result(tmp_path / folder).equity, expected.equity, rtol=1e-6
        )
    assert json.loads((tmp_path / "compared" / "compare.json").read_text())["trials"] == 2
    assert len(pd.read_csv(tmp_path / "orders" / "orders.csv")) == 2

    model = onnxruntime.InferenceSession(tmp_path / "exported" / "policy.onnx")
    steps = run_episode(tt.make_env(run, "test"), run.policy, 5)
    statistics = next(
        t for t in tt.make_env(run).transform if isinstance(t, T.Normalize)
    ).statistics
    memory = np.zeros((8, 12), np.float32)
    for step in steps:
        raw = {each.name: step[each.name] for each in model.get_inputs() if each.name != "memory"}
        raw |= {
            k: (raw[k] * deviation + mean).float() for k, (mean, deviation) in statistics.items()
        }
        action, memory = model.run(
            None, {k: v.numpy() for k, v in raw.items()} | {"memory": memory}
        )
        assert_close(torch.from_numpy(action), step["action"], rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_an_env_of_plain_objects_is_stored_with_its_terms_and_statistics(tmp_path):
    bars = random_bars(bars=200)
    base = envs.TradingEnv(
        bars,
        Period("train", 0, 100, range(100)),
        scheme=envs.Weights(max_weight=0.4),
        account=envs.AccountConfig(fee={"A": 0.01, "default": 0.002}, short=True),
        rules=[envs.MaxDrawdown(0.5)],
        decide_every=2,
        num_envs=4,
    )
    scaler = E.ObservationNorm(in_keys=["observation"], standard_normal=True, eps=0.1)
    seen = (
        T.ReturnWindow(3),
        own_parts.RunningMean(),
        T.AccountState(),
        T.Normalize(),
        T.Flatten(),
    )
    env = E.TransformedEnv(base, E.Compose(*seen, scaler, E.StepCounter(), T.TurnoverCap(0.3)))
    scaler.init_stats(40, reduce_dim=(0, 1), cat_dim=1)
    actor = stock.gaussian(env)
    result = tt.backtest(tt.save_run(actor, env, tmp_path / "run").path)
    assert result.equity.index[0] == bars.times[150]  # half of the rest is for validation
    expected = evaluate(actor, env, Period("test", 150, 200, range(100)))
    np.testing.assert_allclose(result.equity, expected.equity, rtol=1e-6)
    assert "turnover_cap" in set(result.trades["reason"])


def test_a_policy_that_has_learnt_on_all_bars_gets_orders_and_no_verdict(tmp_path):
    env = E.TransformedEnv(
        envs.TradingEnv(random_bars()), E.Compose(T.ReturnWindow(3), T.Flatten())
    )
    run = tt.save_run(stock.gaussian(env), env, tmp_path / "run")
    assert len(tt.orders(run)) == 3 and not (run.path / "test").exists()
    with pytest.raises(tt.UserError, match="no test period"):
        tt.backtest(run)


@pytest.mark.slow
def test_a_module_that_cannot_be_traced_is_rebuilt_by_a_function(tmp_path, capsys):
    env, actor = stock.flat_env(), stock.branching()
    with pytest.raises(tt.UserError, match=r"cannot be traced: .* Pass rebuild="):
        tt.save_run(actor, env, tmp_path / "run")
    assert not (tmp_path / "run" / "policy").exists() and not capsys.readouterr().err
    for unnamed in lambda: actor, partial(stock.branching):
        with pytest.raises(tt.UserError, match="top of a module"):
            tt.save_run(actor, env, tmp_path / "run", rebuild=unnamed)
    run = tt.save_run(actor, env, tmp_path / "run", rebuild=stock.branching)
    expected = evaluate(actor, env, split(env.bars).test)
    np.testing.assert_allclose(tt.backtest(run.path).equity, expected.equity)


@pytest.mark.parametrize(
    "change",
    [
        lambda module: module["graph"]["operations"][0].__setitem__(1, "aten.from_file.default"),
        lambda module: module["graph"]["operations"][0].__setitem__(1, "os.system.default"),
        lambda module: module.update(graph=None, rebuild="os.getcwd"),
        lambda module: module.update(graph=None, rebuild="tempfile.mkdtemp"),
    ],
)
@pytest.mark.slow_variants
def test_a_stored_module_can_call_only_operations_on_tensors(tmp_path, change):
    run, _ = saved(tmp_path / "run", "deterministic")
    content = json.loads((file := run.path / "policy" / "policy.json").read_text())
    change(content["module"])
    file.write_text(json.dumps(content))
    with pytest.raises(tt.UserError, match=r"damaged|a function of yours"):
        tt.load_policy(run)


class Counting(torch.nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, inputs):
        self.calls += 1
        return super().forward(inputs).tanh()


class Drifting(torch.nn.Linear):
    calls = 0

    def forward(self, inputs):
        self.calls += 1
        return (super().forward(inputs) + self.calls / 10).tanh()


@pytest.mark.parametrize(
    ("kind", "message"), [(Counting, "changes its"), (Drifting, "differently")]
)
def test_a_module_that_would_not_load_the_same_is_refused(tmp_path, kind, message):
    env = stock.flat_env()
    actor = TensorDictModule(kind(*stock.sizes(env)), ["observation"], ["action"])
    with pytest.raises(tt.UserError, match=message):
        tt.save_run(actor, env, tmp_path / "run")
    assert not (tmp_path / "run" / "run.json").exists()


def test_it_is_neither_resumed_nor_written_over(tmp_path):
    run, _ = saved(tmp_path / "run", "deterministic")
    with pytest.raises(tt.UserError, match="its own script"):
        tt.resume(run)
    with pytest.raises(tt.UserError, match="already holds"):
        saved(tmp_path / "run", "gaussian")


ROWS = [{"frames": 10, "loss": 0.5}, {"frames": 20, "loss": 0.25}]


@pytest.mark.parametrize(
    "curve",
    [
        pd.DataFrame(ROWS).set_index("frames"),
        [row | {"loss": torch.tensor(row["loss"], requires_grad=True)} for row in ROWS],
    ],
    ids=["table", "tensors"],
)
def test_a_curve_is_stored_as_numbers_and_ends_with_the_validation(tmp_path, curve):
    env = stock.flat_env()
    stored = tt.save_run(stock.deterministic(env), env, tmp_path / "run", curve=curve).curve
    assert stored["loss"].to_dict() == {10: 0.5, 20: 0.25}
    assert stored["valid_reward"].notna().tolist() == [False, True]


@pytest.mark.parametrize("curve", [[{"loss": 1}], [{"frames": 1, "loss": torch.ones(2)}], [1, 2]])
def test_a_curve_without_frames_or_numbers_is_refused(tmp_path, curve):
    env = stock.flat_env()
    with pytest.raises(tt.UserError, match="rows of single numbers"):
        tt.save_run(stock.deterministic(env), env, tmp_path / "run", curve=curve)


@pytest.mark.parametrize(
    ("actor", "message"),
    [
        (TensorDictModule(torch.nn.LazyLinear(2), ["observation"], ["action"]), "never run"),
        (TensorDictModule(torch.nn.Linear(1, 2), ["observation"], ["action"]), "cannot act"),
        (TensorDictModule(torch.nn.Linear(1, 2), ["seen"], ["action"]), "it has no 'seen'"),
    ],
)
def test_a_module_that_does_not_fit_the_env_is_refused(tmp_path, actor, message):
    with pytest.raises(tt.UserError, match=message):
        tt.save_run(actor, stock.flat_env(), tmp_path / "run")


@pytest.mark.slow
def test_stacked_observations_are_an_input_of_the_export(tmp_path):
    env = stock.flat_env(transforms=[E.CatFrames(3, dim=-1, in_keys=["observation"])])
    run = tt.save_run(actor := stock.gaussian(env), env, tmp_path / "run")
    folder = tt.export(run, tmp_path / "out")
    model = onnxruntime.InferenceSession(folder / "policy.onnx")
    step = list(run_episode(env, actor, 4))[-1]
    (action,) = model.run(None, {"observation": step["observation"].numpy()})
    assert_close(torch.from_numpy(action), step["action"])
