import errno
import json
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pandas as pd
import pytest
import torch
from filelock import FileLock

import trl_trading as tt
from tests.cli.interrupt import started, stopped_run, wait_for
from tests.helpers import python, random_frame
from tests.losses.parts import LOSSES, settings

TERMS = [
    f"+loss.terms.t{index}._target_=trl_trading.losses.{name}"
    for index, name in enumerate(("ValueReplay", "FeatureControl", "RewardPrediction"))
]
RUNNING = (
    "+transforms.running={_target_:torchrl.envs.VecNormV2,in_keys:[account],reduce_batch_dims:true}"
)
GYM = ("env=gym", "env.num_envs=2", "frames=512", "validate_every=512", "loss.batch_size=64")
CASES = {loss: settings(loss) for loss in LOSSES} | {
    "sac_n_step": [*settings("sac"), "loss.n_steps=3", "loss.priority=0.6", "loss.buffer_size=100"],
    "ddpg_ou": [*settings("ddpg"), "loss.noise_kind=ou"],
    "lstm_terms": [*settings("ppo"), "policy=lstm", "policy.feedback=true", "env=brackets", *TERMS],
    "gru_dqn": [*settings("dqn"), "policy=gru", "loss.n_steps=2"],
    "gru_pathwise": [*settings("pathwise"), "policy=gru"],
    "running_statistics": [*settings("ppo"), RUNNING],
    "gym": [*GYM, "env.id=CartPole-v1", "loss.epochs=1"],
}


def whole(folder, *overrides):
    return tt.train(tt.compose(*overrides, f"out={folder}"), quiet=True).path


def outcome(folder):
    """All that must not depend on whether a run was interrupted."""
    curve = pd.read_csv(folder / "curve.csv").drop(columns="seconds").to_csv()
    kept = (folder / "policy" / "weights.safetensors").read_bytes()
    return tt.Run(folder).info["final_weights"], curve, kept


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return whole(tmp_path_factory.mktemp("unbroken"), *settings("ppo"))


@pytest.fixture
def stopped(tmp_path):
    return stopped_run(tmp_path / "stopped", *settings("ppo"))


@pytest.mark.filterwarnings("ignore:.*VecNorm")
@pytest.mark.slow
def test_every_loss_resumes_bit_for_bit_in_a_new_process(tmp_path):
    folders = [stopped_run(tmp_path / name, *chosen) for name, chosen in CASES.items()]
    python(
        "-W",
        "ignore:Support of VecNormV2",
        "-c",
        "import sys, trl_trading as tt; [tt.resume(r) for r in sys.argv[1:]]",
        *folders,
    )
    differing = [
        name
        for name, chosen in CASES.items()
        if outcome(tmp_path / name) != outcome(whole(tmp_path / f"{name}_whole", *chosen))
    ]
    assert not differing


@pytest.mark.slow
def test_raising_the_budget_equals_a_longer_run_at_a_constant_rate(cli):
    chosen = (*settings("ppo"), "loss.schedule=constant")
    whole("run", *chosen, "frames=256")
    assert "is finished, at 256 frames" in cli("resume", "run=run")
    assert "Resuming from 256 of 512" in cli("resume", "run=run", "frames=512")
    assert outcome(Path("run")) == outcome(whole("longer", *chosen))
    assert "below the 512" in cli("resume", "run=run", "frames=128", status=2)


def newest(folder):
    return max((folder / "checkpoint").glob("*.pt"), default=Path())


@pytest.mark.slow
def test_a_run_that_is_killed_at_any_moment_ends_the_same(tmp_path):
    kills = 6
    chosen = (*settings("sac"), "loss.epochs=2", f"frames={512 * kills}", "checkpoint_every=16")
    run, moments = tmp_path / "run", random.Random(0)
    for kill in range(kills):
        before = newest(run)
        command = ("resume", "run=run") if kill else ("train", *chosen, "out=run")
        with started(tmp_path, *command) as process:
            wait_for(lambda before=before: newest(run) != before, process)
            if kill % 2:
                time.sleep(moments.uniform(0, 0.1))
            else:  # in the middle of a save
                wait_for((run / "checkpoint" / ".partial").exists, process)
            process.kill()
        assert not tt.Run(run).info["finished"]
    assert outcome(tt.resume(run, quiet=True).path) == outcome(whole(tmp_path / "whole", *chosen))


@pytest.mark.slow
def test_sigterm_saves_and_says_how_to_go_on(tmp_path):
    endless = (*settings("ppo"), "frames=100000000", "checkpoint_every=100000000")
    with started(tmp_path, "train", *endless, "out=my run") as process:
        wait_for((tmp_path / "my run" / "curve.csv").exists, process)
        with pytest.raises(tt.UserError, match="Another process is writing"):
            tt.resume(tmp_path / "my run")
        process.terminate()
        said = process.communicate()[1]
    assert process.returncode == 128 + signal.SIGTERM
    assert said == "Stopped. Go on with: trl-trading resume 'run=my run'\n"
    assert int(newest(tmp_path / "my run").stem) == tt.Run(tmp_path / "my run").info["frames"] > 0


def test_two_new_runs_cannot_share_a_folder(cli):
    Path("run").mkdir()
    with FileLock("run/.lock"):
        assert "Another process" in cli("train", *settings("ppo"), "out=run", status=2)


@pytest.mark.parametrize("damage", ["cut short", "one bit", "empty"])
@pytest.mark.slow_variants
def test_a_damaged_checkpoint_leaves_the_one_before(cli, stopped, unbroken, damage):
    content = bytearray((file := newest(stopped)).read_bytes())
    weight = next(iter(torch.load(file)["trainer"]["learner"]["networks"].values()))
    content[content.index(weight.numpy().tobytes())] ^= 1
    file.write_bytes({"cut short": content[:-999], "one bit": content, "empty": b""}[damage])
    said = cli("resume", f"run={stopped}")
    assert "is damaged" in said and "Resuming from 128" in said
    assert outcome(stopped) == outcome(unbroken)


def test_a_full_disk_leaves_the_checkpoint_before(cli, stopped, unbroken):
    if not Path("/dev/full").exists():
        pytest.skip("there is no /dev/full")
    (stopped / "checkpoint" / ".partial").symlink_to("/dev/full")
    assert os.strerror(errno.ENOSPC) in cli("resume", f"run={stopped}", status=2)
    assert "Resuming from 256" in cli("resume", f"run={stopped}")
    assert outcome(stopped) == outcome(unbroken)


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def test_a_checkpoint_cannot_run_code(cli, stopped):
    for file in (stopped / "checkpoint").iterdir():
        torch.save({"format": 1, "trainer": Trap()}, file)
    assert "Every checkpoint" in cli("resume", f"run={stopped}", status=2)
    assert not Path("sprung").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("policy.hidden=[4]", "policy.hidden was [8] and is now [4]"),
        ("loss.lr=0.1", "loss.lr was 0.0005 and is now 0.1"),
        ("loss=sac", "cannot be changed"),
        ("env.fee=0", "env.fee was null"),
        ("transforms.window=null", "transforms.window"),
    ],
)
def test_a_change_is_refused_by_name(cli, unbroken, override, message):
    assert message in cli("resume", f"run={unbroken}", "frames=1024", override, status=2)


def test_a_config_that_was_edited_is_refused(cli, stopped):
    config = stopped / "config.yaml"
    config.write_text(config.read_text().replace("gamma: 0.9", "gamma: 0.5"))
    assert "loss.gamma was 0.9 and is now 0.5" in cli("resume", f"run={stopped}", status=2)


def test_the_data_may_move_but_not_change(cli):
    table = random_frame()
    table.to_csv("prices.csv")
    stopped_run(Path("run"), "data.path=prices.csv", *settings("ppo")[3:])
    shutil.copy("prices.csv", "moved.csv")
    table.assign(close=table["close"] * 1.001).to_csv("prices.csv")
    assert "the data that it was trained on" in cli("resume", "run=run", status=2)
    cli("resume", "run=run", "data.path=moved.csv")
    assert json.loads(Path("run/run.json").read_text())["finished"]
