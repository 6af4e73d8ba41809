import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import hydra
import pandas as pd
import pytest
from omegaconf import OmegaConf

import trl_trading as tt
from tests.helpers import TINY, python, random_frame
from trl_trading.cli.usage import usage


def test_help_needs_no_torch():
    code = (
        "import sys; from trl_trading.cli.main import main; main(['--help']); print(*sys.modules)"
    )
    said = python("-c", code, fresh=True).stdout
    assert "trl-trading train data.path=" in said and not {"torch", "pandas"} & set(said.split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train data.path=nowhere.csv", "no file at nowhere.csv"),
        ("train data.path=no_close.csv", "no close column"),
        ("train data.path=zero.csv", "the close of A at 2021-01-10 is 0"),
        ("train data.path=short.csv", "transforms.window.size needs 8 earlier bars"),
        ("train env.fe=0", "Did you mean 'env.fee'"),
        ("train +env.fe=0", "env.fe is not an option. Did you mean 'fee'"),
        ("train +sed=0", "Did you mean 'seed'"),
        ("train +loss.rate=0", "loss.rate is not an option"),
        ("train +policy.depth=0", "policy.depth is not an option"),
        ("train +data.file=x", "data.file is not an option"),
        ("train +collector.x=0", "collector.x is not an option"),
        ("train +transforms.window.sise=3", "Did you mean 'size'"),
        ("train loss=pop", "loss=pop is not an option"),
        ("train preset=null", "preset=null is not an option"),
        ("train loss=3", "loss=3 is not an option"),
        ("train policy=[mlp]", "policy=[mlp] is not an option"),
        ("train env.max_shares=5", "belongs to env=shares"),
        ("train env.fee=lots", "env.fee='lots' is not valid"),
        ("train env.fee=0.1%", "such as 0.001 for 0.1%"),
        ("backtest run=nowhere", "no trained policy at nowhere"),
        ("train env.turbulence_bars=9", "env.max_turbulence is required"),
        ("train env.max_weight=2", "env.max_weight=2 is more than env.leverage=1"),
        ("train env.episode_bars=5 env.decide_every=2", "multiple of 2"),
        ("train env.flatten_at=4pm", "write it like 16:00"),
        ("train collector.frames_per_batch=300", "multiple of 256"),
        ("train data.features=[volume] transforms.columns=null", "no transform shows it"),
        ("train +transforms.x._target_=os.system +transforms.x.command=ls", "is not called"),
        ("train seed=1,2", "Add -m"),
        ("train policy.hidden=8,8", "write a list: 'policy.hidden=[8,8]'"),
        ("train policy.hidden=0", "greater than or equal to 1"),
        ("train env.decide_every=1y", "a number of bars, a duration that divides a day"),
        ("train ~loss.entropi", "Unknown key 'loss.entropi'"),
        ("train device=tpu", "Use cpu"),
        ("train out=zero.csv", "Name a folder"),
        ("train zero.csv", "data.path=zero.csv"),
        ("trian", "nvalid choice"),
        ("backtest", "either run=DIR"),
        ("backtest run=.", "no trained policy"),
        ("backtest actions=a.csv loss.lr=1", "loss.lr has no effect"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(cli, arguments, message):
    table = random_frame(assets=1)
    table.drop(columns="close").to_csv("no_close.csv")
    table.assign(close=table["close"].mask(table.index == 6, 0)).to_csv("zero.csv")
    table[:12].to_csv("short.csv")
    assert message in cli(*arguments.split(), status=2)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "name", ["prices (1).csv", "^DJI.csv", "EURUSD=X.csv", "données.csv", "it's ${a}, [b].csv", "7"]
)
@pytest.mark.slow_variants
def test_paths_work_as_typed(cli, monkeypatch, tmp_path, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    random_frame().to_csv(name)
    cli("train", *TINY[3:], "frames=256", f"data.path=~/{name}", f"out={name}.run")
    assert OmegaConf.load(f"{name}.run/config.yaml").data.path == str(tmp_path / name)
    assert "Back-test" in cli("backtest", f"run={name}.run")


@pytest.mark.parametrize(
    "pattern", ["a [x]/*.csv", "a [x]/[A] (?).csv", "a */[A] (*).csv", "a [x]/?A? ([0-9]).csv"]
)
def test_brackets_in_a_glob_are_first_taken_as_a_name(cli, pattern):
    for folder, bars in ("a [x]", 30), ("a x", 40):
        Path(folder).mkdir()
        name = "[A] (1).csv" if bars == 30 else "A (1).csv"
        random_frame(bars=bars).to_csv(Path(folder, name))
    assert "30 bars" in cli("data", f"data.path={pattern}")


def test_a_folder_without_code_is_no_module(cli, monkeypatch):
    Path("some_library").mkdir()
    Path("some_library/run.json").touch()
    Path("my_parts").mkdir()
    Path("my_parts/data.py").write_text(
        "from importlib.util import find_spec\n"
        "from trl_trading.data import Files as Source\n"
        "assert find_spec('some_library') is None\n"
    )
    cli("data", "data._target_=my_parts.data.Source")


OWN_CLASSES = """
from trl_trading.losses import SAC
from trl_trading.policies import MLP

class Loss(SAC):
    def __init__(self, lr):
        super().__init__(lr=lr, batch_size=32)

class Network(MLP):
    def __init__(self, specs, hidden: int, activation):
        super().__init__(specs, [hidden + 1], activation)
"""


@pytest.mark.slow
def test_the_advice_for_a_class_with_fewer_keys_works_as_pasted(cli, monkeypatch):
    Path("fewer.py").write_text(OWN_CLASSES)
    monkeypatch.delitem(sys.modules, "fewer", raising=False)
    own = ("loss=sac", "loss._target_=fewer.Loss", "policy._target_=fewer.Network")
    command = ("train", *TINY, *own, "policy.hidden=7", "frames=256", "out=run")
    advice = cli(*command, status=2).partition(" or add ")[2].removesuffix(".\n")
    assert "'~loss.gamma'" in advice and "target_entropy" not in advice
    cli(*command, *shlex.split(advice), "~loss.target_entropy")
    assert set(OmegaConf.load("run/config.yaml").loss) == {"_target_", "lr", "temperature"}


def test_a_null_key_can_be_deleted_in_python_and_in_a_sweep(cli):
    assert "target_entropy" not in tt.compose("loss=sac", "~loss.target_entropy").loss
    shown = cli("train", "-m", "loss=sac", "~loss.target_entropy", "--cfg", "job")
    assert "auto_temperature" in shown and "target_entropy" not in shown


def test_one_item_counts_as_a_list_of_one(cli, tiny_run):
    cli("train", *TINY, "policy.hidden=8", "out=run")
    assert tt.Run("run").info["final_weights"] == tiny_run.info["final_weights"]


@pytest.mark.parametrize("shell", ["bash", "zsh"])
def test_the_examples_reach_the_command_as_written(tmp_path, shell):
    if not shutil.which(shell):
        pytest.skip(f"there is no {shell}")
    lines = [line for line in usage().splitlines() if line.startswith("  trl-trading ")]
    strict = {"bash": "shopt -s failglob", "zsh": "setopt nomatch"}[shell]
    script = "\n".join([strict, *(f"echo {line}" for line in lines)])
    said = subprocess.run([shell, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert said.stdout.splitlines() == [" ".join(shlex.split(line)) for line in lines]


def test_names_work_as_typed():
    cfg = tt.compose("data.features=[^VIX, 10y rate,007]", "env.fee={^GSPC:0.01,default:0}")
    assert cfg.data.features == ["^VIX", "10y rate", "007"]
    assert dict(cfg.env.fee) == {"^GSPC": 0.01, "default": 0}


def test_a_window_of_7_shows_in_the_observation_and_the_saved_config(cli):
    cli("train", *TINY, "transforms.window.size=7", "transforms.indicators=null", "out=run")
    assert OmegaConf.load("run/config.yaml").transforms.window.size == 7
    said = cli("inspect", "run=run")
    assert "[2, 7, 1]" in said and "indicators" not in said


def test_a_run_is_never_overwritten(cli, tiny_run):
    before = (tiny_run.path / "run.json").read_text()
    assert "already holds" in cli("train", *TINY, "seed=5", f"out={tiny_run.path}", status=2)
    assert "already holds" in cli(
        "backtest", f"run={tiny_run.path}", f"out={tiny_run.path}", status=2
    )
    assert (tiny_run.path / "run.json").read_text() == before


@pytest.mark.slow
def test_backtest_starts_from_the_saved_config_and_applies_what_is_typed(cli, tiny_run):
    run = f"run={tiny_run.path}"
    cli("backtest", run, "out=same")
    assert Path("same/equity.csv").read_text() == (tiny_run.path / "test/equity.csv").read_text()
    cli("backtest", "-m", run, "env.fee=0,0.01", "out=fees")
    free, dear = (json.loads(Path(f"fees/env.fee-{f}/metrics.json").read_text()) for f in (0, 0.01))
    assert free["agent"]["costs"] == 0 < dear["agent"]["costs"]
    assert "not out of sample" in cli("backtest", run, "data.test_start=2000-01-05")
    for key, message in [
        ("transforms.window.size=3", "transforms.window cannot change"),
        ("transforms.indicators.names=[rsi_14,macd,close_60_sma,volatility_20]", "cannot change"),
        ("+transforms.p._target_=trl_trading.transforms.DrawdownPenalty", "cannot change"),
        ("env.short=true", "would not use wider limits"),
        ("transforms.normalize=null", "cannot change"),
        ("env=shares", "cannot be changed"),
        ("frames=5", "no effect"),
    ]:
        assert message in cli("backtest", run, key, status=2)


def test_backtest_replays_an_actions_file(cli):
    Path("p.csv").write_text("date,open,close\n2021-01-04,9,10\n2021-01-05,10,12\n")
    Path("a.csv").write_text("time,p\n2021-01-04,0.5\n")
    cli("backtest", "actions=a.csv", "data.path=p.csv", "env.cash=1000", "env.fee=0.01", "out=o")
    assert Path("o/trades.csv").read_text().splitlines()[1] == "2021-01-05,p,50.0,10.0,5.0,order"
    assert pd.read_csv("o/equity.csv")["agent"].tolist() == [1000, 1095]
    block = ("data.path=p.csv", "data.valid_start=2021-01-05", "data.features=[x]")
    terms = ("env.cash=1000", "env.fee=0.01", "env.num_envs=3", "env.episode_bars=9")
    said = cli("backtest", "actions=a.csv", *block, *terms, "out=again")
    assert "data.valid_start has no effect" in said
    assert pd.read_csv("again/equity.csv")["agent"].tolist() == [1000, 1095]
    assert "2 bars" in cli("data", *block)


def test_inspect_shows_an_episode(cli):
    said = cli("inspect", "env=signals", "env.episode_bars=20", "steps=3", "out=seen")
    assert all(word in said for word in ("returns", "action", "reward", "Their orders"))
    assert len(pd.read_csv("seen/steps.csv")) == 20


def test_compose_works_inside_another_hydra_application(tmp_path):
    (tmp_path / "mine.yaml").write_text("answer: 42")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert tt.compose("seed=3").seed == 3
        assert hydra.compose("mine").answer == 42


def test_a_users_option_cannot_hide_behind_a_built_in_one(cli):
    Path("conf/loss").mkdir(parents=True)
    Path("conf/loss/ppo.yaml").write_text("lr: 1")
    assert "Rename it" in cli("train", "--config-dir", "conf", status=2)


def test_a_saved_run_is_not_told_to_choose_another_option(cli, tiny_run):
    said = cli("backtest", f"run={tiny_run.path}", "env.max_shares=5", status=2)
    assert "belongs to env=shares. Train a run with that" in said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "unused"),
    [
        ("data", "torch scipy numba"),
        ("train env.fe=1", "torch pandas"),
        ("train frame=1", "torch pandas"),
        ("orders run=RUN env.fe=1", "torch pandas"),
        ("orders run=RUN", "scipy.stats scipy.signal matplotlib statsmodels sklearn"),
    ],
)
def test_a_command_imports_no_slow_library_that_it_does_not_use(tmp_path, tiny_run, line, unused):
    words = line.replace("RUN", str(tiny_run.path)).split()
    done = python(
        "-X", "importtime", "-m", "trl_trading", *words, cwd=tmp_path, check=False, fresh=True
    )
    assert not {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()} & {
        *unused.split()
    }
    assert ("Did you mean" in done.stderr) == ("pandas" in unused) == (done.returncode == 2)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("env.commission=1", "Did you mean 'env.fee'?"),
        ("loss.learning_rate=1", "Did you mean 'loss.lr'?"),
        ("fee=1", "Did you mean 'env.fee'?"),
        ("path=p.csv", "Did you mean 'data.path'?"),
        ("env.holdings.AAA=1", "Write 'env.holdings={AAA:VALUE}'"),
    ],
)
def test_a_likely_slip_gets_the_key_that_was_meant(cli, words, said):
    assert said in cli("train", words, status=2)
