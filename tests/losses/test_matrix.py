import dataclasses
import json
from itertools import product

import pytest
import torch
from omegaconf import OmegaConf

import trl_trading as tt
from tests.helpers import python
from tests.losses.parts import LOSSES, POLICIES, SCHEMES, market, settings, trainer
from trl_trading.experiment.config import CONF

CONTINUOUS, DISCRETE = {"weights", "risk", "shares"}, {"positions", "signals", "brackets"}
ONLY = {"td3": CONTINUOUS, "ddpg": CONTINUOUS, "naf": CONTINUOUS}
ONLY |= {"pathwise": {"weights", "risk"}, "dqn": DISCRETE, "dqfd": DISCRETE}
ACCEPTED = [pair for pair in product(LOSSES, SCHEMES) if pair[1] in ONLY.get(pair[0], SCHEMES)]
REFUSED = [pair for pair in product(LOSSES, SCHEMES) if pair not in ACCEPTED]


def policies_for(loss, scheme):
    """A loss meets every policy once with continuous actions, and once with discrete ones.

    The schemes of each kind share the policies out, in another way for each loss.
    """
    kind = CONTINUOUS if scheme in CONTINUOUS else DISCRETE
    alike = sorted(kind & ONLY.get(loss, kind))
    first = (alike.index(scheme) + list(LOSSES).index(loss)) % len(alike)
    return list(POLICIES)[first :: len(alike)]


@pytest.mark.parametrize(("loss", "scheme"), REFUSED)
def test_a_loss_refuses_actions_that_it_cannot_learn(loss, scheme):
    env = market(scheme)
    for policy in POLICIES:
        with pytest.raises(tt.UserError, match=f"loss={loss} needs .* Use env="):
            trainer(env, loss, policy)


def test_every_policy_meets_every_scheme_and_every_loss():
    tried = [(*pair, policy) for pair in ACCEPTED for policy in policies_for(*pair)]
    assert {each[1:] for each in tried} == set(product(SCHEMES, POLICIES))
    assert {each[::2] for each in tried} == set(product(LOSSES, POLICIES))


@pytest.mark.parametrize(("loss", "scheme"), ACCEPTED)
def test_an_update_moves_the_policy_and_its_actions_stay_valid(loss, scheme):
    env = market(scheme)
    once = {"epochs": 1} if hasattr(LOSSES[loss], "epochs") else {}
    for policy in policies_for(loss, scheme):
        training = trainer(env, loss, policy, frames=16, **once)
        before = [weight.clone() for weight in training.learner.policy.parameters()]
        trained = training.run()
        assert not all(map(torch.equal, before, trained.parameters())), policy
        step = trained(env.reset())
        assert env.action_spec.is_in(step["action"]), policy
        assert not step["action"][~step["tradable"]].any(), policy


@pytest.mark.parametrize("loss", LOSSES)
def test_a_config_file_holds_the_defaults_of_its_constructor(loss):
    written = OmegaConf.to_container(OmegaConf.load(CONF / "loss" / f"{loss}.yaml"))
    assert written.pop("_target_").endswith(LOSSES[loss].__name__)
    assert written.pop("optimizer") == {"_target_": "torch.optim.Adam", "_partial_": True}
    assert written | {"optimizer": torch.optim.Adam} == dataclasses.asdict(LOSSES[loss]())


@pytest.mark.slow
def test_every_loss_and_policy_acts_the_same_in_a_new_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = {}
    for index, loss in enumerate(LOSSES):
        policy = list(POLICIES)[index % len(POLICIES)]
        run = tt.train(tt.compose(*settings(loss), f"policy={policy}", "frames=128"), quiet=True)
        assert run.path.name.endswith(f"_{loss}_{POLICIES[policy].__name__.lower()}")
        assert run.info["loss"] == loss
        expected[str(run.path)] = (run.path / "test" / "equity.csv").read_text()
    again = "print(json.dumps({run: tt.backtest(run).equity.to_csv() for run in sys.argv[1:]}))"
    done = python("-c", f"import json, sys, trl_trading as tt; {again}", *expected)
    assert json.loads(done.stdout) == expected


@pytest.mark.parametrize(
    ("loss", "policy", "name"),
    [
        ("ppo", "lstm", "CartPole-v1"),
        ("trpo", "mlp", "Pendulum-v1"),
        ("dqn", "mlp", "FrozenLake-v1"),
        ("sac", "gru", "Pendulum-v1"),
    ],
)
@pytest.mark.slow_variants
def test_a_gymnasium_env_trains_through_the_same_loop(cli, loss, policy, name):
    sizes = ("env.num_envs=2", "frames=128", "loss.batch_size=64", "loss.epochs=1")
    chosen = (f"env.id={name}", f"loss={loss}", f"policy={policy}", "validate_every=128")
    assert "A mean return of" in cli("train", "env=gym", *chosen, *sizes, "out=run")
    assert OmegaConf.load("run/config.yaml").loss.gamma == 0.99
    assert "works on a market" in cli("explain", "run=run", status=2)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("env=gym env.id=Pendulum-v1 loss=pathwise", "needs a gradient"),
        ("env=gym env.id=Pendulum-v1 policy=eiie", "needs a market's assets"),
        ("env=gym env.id=Nothing-v0", "env.id=Nothing-v0 cannot be made"),
        ("loss=pathwise env.rounding=tracking", "needs lots"),
        ("loss=pathwise collector=sync", "uses no collector"),
        ("policy=conv transforms.window=null", "needs a window"),
        ("loss=bc", "loss.demonstrations is needed"),
        ("loss=bc loss.demonstrations=nobody", "no teacher 'nobody'"),
        ("loss=sac +loss.terms.v._target_=trl_trading.losses.ValueReplay", "on-policy critic"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(cli, tmp_path, overrides, message):
    assert message in cli("train", *overrides.split(), status=2)
    assert not list(tmp_path.iterdir())
