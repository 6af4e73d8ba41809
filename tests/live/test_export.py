import json
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.envs import ExplorationType, set_exploration_type

import trl_trading as tt
from tests.helpers import ROOT, python
from tests.live.common import scramble
from tests.losses.parts import LOSSES, POLICIES, settings
from trl_trading.experiment.run_folder import saved_config

# One account through its episode, by the description alone, under both runtimes.
ELSEWHERE = """
import json, sys
sys.modules.update(trl_trading=None, torchrl=None, tensordict=None)
import numpy as np, onnxruntime, torch

for folder in sys.argv[1:]:
    described = json.load(open(f"{folder}/export.json"))
    seen = dict(np.load(f"{folder}/seen.npz"))
    session = onnxruntime.InferenceSession(f"{folder}/policy.onnx")
    program = torch.export.load(f"{folder}/policy.pt2").module()
    for run in (
        lambda inputs: session.run(None, inputs),
        lambda inputs: [o.detach().numpy() for o in program(*map(torch.tensor, inputs.values()))],
    ):
        memory = None
        for step, expected in enumerate(seen["action"]):
            inputs = {}
            for each in described["inputs"]:
                if each["name"] != "memory":
                    inputs[each["name"]] = seen[each["name"]][step]
                else:
                    inputs["memory"] = memory if step else np.zeros((1, each["shape"][1]), "f4")
            action, *rest = run(inputs)
            memory = rest[0] if rest else None
            np.testing.assert_allclose(action, expected, atol=1e-5, rtol=0, err_msg=folder)
    assert len(np.unique(seen["action"])) > 1, folder
"""


def exported(cli, run, out):
    """Export, and keep what a back-test does beside the raw features that it does it on."""
    cli("export", f"run={run}", f"out={out}")
    config = saved_config(run)
    config.env["num_envs"] = 1
    env, policy = tt.make_env(config, "test"), tt.load_policy(run)
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        steps = env.rollout(11, policy).transpose(0, 1)
    seen = {key: value.numpy() for key, value in steps.exclude("next").items()}
    bars, rows = env.base_env.bars, seen["bar"]
    for each in env.transform:
        if getattr(each, "standardized", False):
            values = each._as_array(each.compute(bars), bars).astype("f4")
            window = [values[rows - lag] for lag in range(each.window or 1)[::-1]]
            seen[each.name] = np.stack(window, -2).reshape(seen[each.name].shape)
    np.savez(f"{out}/seen.npz", **seen)
    return out


@pytest.mark.slow
def test_exports_act_the_same_without_this_package(cli, runs):
    python("-W", "ignore", "-c", ELSEWHERE, *(exported(cli, runs(k), k) for k in ("mlp", "lstm")))
    described = json.loads(Path("lstm/export.json").read_text())
    inputs = {each["name"]: each for each in described["inputs"]}
    assert inputs["returns"]["shape"] == ["batch", 3, 8, 1] and inputs["memory"]["shape"][1] == 16
    assert inputs["returns"]["normalised_inside"] and not inputs["account"]["normalised_inside"]
    assert [each["name"] for each in described["outputs"]] == ["action", "next_memory"]
    assert inputs["indicators"]["features"][0] == "macd"
    assert not any(
        str(ROOT).encode() in file.read_bytes() for file in Path("lstm").glob("policy.*")
    )
    assert described["assets"] == ["A", "B", "C"]
    assert "already holds" in cli("export", f"run={runs('mlp')}", "out=mlp", status=2)


@pytest.mark.slow
def test_every_loss_and_policy_exports(cli, runs):
    folders = [
        exported(cli, runs(kind), kind) for kind in ("eiie", "shares", "brackets", "systematic")
    ]
    for index, loss in enumerate(LOSSES):
        policy = list(POLICIES)[index % len(POLICIES)]
        cli("train", *settings(loss), f"policy={policy}", f"out={loss}")
        scramble(Path(loss), 0.15 if policy == "attention" else 0.5)  # more pins it to a bound
        folders.append(exported(cli, loss, f"{loss}_{policy}"))
    python("-W", "ignore", "-c", ELSEWHERE, *folders)


@pytest.mark.slow
def test_the_scaler_of_a_gymnasium_env_is_inside(cli):
    scaler = "{_target_:torchrl.envs.ObservationNorm,loc:1.0,scale:3.0,in_keys:[observation]}"
    small = ("env=gym", "env.id=Pendulum-v1", "frames=256", "collector.frames_per_batch=256")
    cli("train", *small, f"+transforms.scaler={scaler}", "out=run")
    cli("export", "run=run", "out=out")
    raw = torch.tensor([[0.3, -0.5, 2.0]])
    (action,) = torch.export.load("out/policy.pt2").module()(raw)
    expected = tt.load_policy("run")(TensorDict(observation=3 * raw + 1, batch_size=[1]))["action"]
    assert action.item() == pytest.approx(expected.item(), abs=1e-6)
