"""A command writes the same files from the shell and from Python, with a preset and overrides."""

import json
from pathlib import Path
from shutil import copytree

import pytest
from omegaconf import OmegaConf

import trl_trading as tt
from tests.helpers import random_frame
from tests.test_docs import Vendor
from trl_trading.cli.usage import COMMANDS, read_help
from trl_trading.data import vendors
from trl_trading.experiment.config import CONF

PRESET, FEE = "preset=finrl_ensemble", "env.fee=0.002"
DATA = ["data.path=p.csv", "env.turbulence_bars=20", "+transforms.turbulence.bars=20"]
SMALL = [*DATA, FEE, "frames=256", "validate_every=256", "policy.hidden=[8]"]
TRAIN = ["preset=finrl", *SMALL, "loss=ppo", "loss.lr=0.002"]
FOLDS = [PRESET, *SMALL, "loss.gamma=0.8", "loss.tau=0.05", "test_bars=80", "valid_bars=30"]
LIVE = ["preset=finrl", FEE]
# By command: the shell's words, and the call. OUT is a folder, or starts the name of a file.
CASES = {
    "train": ([*TRAIN, "out=OUT"], lambda out: tt.train(tt.compose(*TRAIN, f"out={out}"))),
    "walkforward": (
        [*FOLDS, "candidates=[ppo,ddpg]", "out=OUT"],
        lambda out: tt.walkforward(tt.compose(*FOLDS, f"out={out}"), candidates=["ppo", "ddpg"]),
    ),
    "resume": (["run=OUT", "frames=512"], lambda out: tt.resume(out, "frames=512")),
    "backtest": (
        ["run=run", *LIVE, "out=OUT"],
        lambda out: tt.backtest("run", *LIVE, f"out={out}"),
    ),
    "explain": (
        ["run=run", *LIVE, "period=test", "out=OUT"],
        lambda out: tt.explain("run", *LIVE, f"out={out}", period="test"),
    ),
    "inspect": (["run=run", *LIVE, "out=OUT"], lambda out: tt.inspect("run", *LIVE, f"out={out}")),
    "compare": (
        ["runs=run", "env.fee=0.003", "out=OUT"],
        lambda out: tt.compare("run", "env.fee=0.003", f"out={out}"),
    ),
    "orders": (
        ["run=run", *LIVE, "holdings=held.csv", "allow_stale=true", "out=OUT"],
        lambda out: tt.orders("run", *LIVE, f"out={out}", holdings="held.csv", allow_stale=True),
    ),
    "paper": (
        ["run=run", "account=OUT.db", *LIVE, "start=2021-11-01", "out=OUT"],
        lambda out: tt.paper("run", f"{out}.db", *LIVE, f"out={out}", start="2021-11-01"),
    ),
    "trade": (
        ["run=run", "account=OUT.db", *LIVE, "broker=manual", "allow_stale=true", "out=OUT"],
        lambda out: tt.trade(
            "run", f"{out}.db", *LIVE, f"out={out}", broker="manual", allow_stale=True
        ),
    ),
    "export": (["run=run", "out=OUT"], lambda out: tt.export("run", out)),
    "data": (
        ["data.path=p.csv", "data.bar=1w", "out=OUT/p.parquet"],
        lambda out: tt.check_data(None, "data.path=p.csv", "data.bar=1w", f"out={out}/p.parquet"),
    ),
    "download": (
        ["data.assets=[A]", "out=OUT/p.csv"],
        lambda out: tt.download(f"{out}/p.csv", "data.assets=[A]"),
    ),
}
TIMED = ("curve.csv", "run.json")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    random_frame(bars=320).to_csv(folder / "p.csv", index=False)
    (folder / "held.csv").write_text("asset,quantity\ncash,5000\nA,10\n")
    words = [word.replace("p.csv", str(folder / "p.csv")) for word in TRAIN]
    tt.train(tt.compose(*words, f"out={folder / 'run'}"), quiet=True)
    return folder


def files(folder):
    kinds = (".csv", ".json", ".safetensors", ".parquet", ".txt")
    return {
        str(file.relative_to(folder)): file.read_bytes().replace(folder.encode(), b"")
        for file in Path(folder).rglob("*")
        if file.suffix in kinds and file.name not in TIMED
    }


def test_every_command_has_a_case_and_a_function():
    assert sorted([*CASES, "audit"]) == COMMANDS
    assert all(callable(getattr(tt, read_help(name).function)) for name in COMMANDS)


@pytest.mark.parametrize("name", CASES)
def test_the_shell_and_python_write_the_same(cli, home, monkeypatch, name):
    monkeypatch.setattr(vendors, "Yahoo", Vendor)
    copytree(home, Path.cwd(), dirs_exist_ok=True)
    for out in ("by_shell", "by_calls") if name == "resume" else ():
        copytree("run", out)
    words, call = CASES[name]
    cli(name, *(word.replace("OUT", "by_shell") for word in words))
    call("by_calls")
    assert files("by_shell") == files("by_calls") != {}
    if name == "walkforward":
        chosen = json.loads(Path("by_calls/walkforward.json").read_text())["settings"]["candidates"]
        tuned = OmegaConf.load(CONF / "tuned/loss/finrl_ensemble/ddpg.yaml")
        assert (
            chosen["ddpg"].items()
            >= {**tuned.get("loss", tuned), "tau": 0.05, "gamma": 0.8}.items()
        )
        assert chosen["ppo"]["gamma"] == 0.8 and "tau" not in chosen["ppo"]


def test_the_shell_and_python_find_the_same_leak(cli, home):
    copytree(home, Path.cwd(), dirs_exist_ok=True)
    table = random_frame(bars=320)
    table.assign(tomorrow=table.groupby("asset")["open"].pct_change().shift(-2)).to_csv("p.csv")
    words = ["preset=finrl", *DATA, "env.fill=next_open", "data.features=[tomorrow]"]
    (finding,) = tt.audit(tt.compose(*words))
    assert finding.message in cli("audit", *words, status=1)


def test_a_loss_that_was_edited_after_composing_is_not_dropped_for_candidates():
    cfg = tt.compose("data=planted")
    cfg.loss.lr = 0.1
    with pytest.raises(tt.UserError, match=r"as overrides to tt.compose"):
        tt.walkforward(cfg, candidates=["ppo", "a2c"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: tt.explain(run, "loss.lr=0.1"), "loss.lr has no effect on `explain`"),
        (lambda run: tt.explain(run, "perod=test"), "Did you mean 'period'"),
        (lambda run: tt.explain(run, period="later"), "period='later' is not valid"),
        (lambda run: tt.explain(run, "period=test", period="valid"), "given twice"),
        (lambda run: tt.backtest(run, ["env.fee=0"]), "as text of its own"),
    ],
)
def test_python_refuses_what_the_shell_does(tiny_run, call, message):
    with pytest.raises(tt.UserError, match=message):
        call(tiny_run)
