"""TorchRL's own actors and losses, as its tutorials build them."""

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import modules as M
from torchrl import objectives as O

import trl_trading as tt
from tests.helpers import TINY
from trl_trading.transforms import Flatten


def flat_env(*overrides, transforms=()):
    torch.manual_seed(0)
    config = tt.compose(*TINY, "env.short=true", "audit=false", *overrides)
    return tt.make_env(config, transforms=[Flatten(), *transforms])


def sizes(env):
    return env.observation_spec["observation"].shape[-1], env.action_spec.shape[-1]


def gaussian(env, before=(), key="observation", width=None):
    inputs, actions = sizes(env)
    network = nn.Sequential(
        M.MLP(width or inputs, 2 * actions, num_cells=[8]), NormalParamExtractor()
    )
    return M.ProbabilisticActor(
        TensorDictSequential(*before, TensorDictModule(network, [key], ["loc", "scale"])),
        in_keys=["loc", "scale"],
        spec=env.action_spec_unbatched,
        distribution_class=M.TanhNormal,
        return_log_prob=True,
    )


def recurrent(env, kind=M.LSTMModule):
    """It adds the primer to `env`."""
    rnn = kind(input_size=sizes(env)[0], hidden_size=6, in_key="observation", out_key="embedding")
    env.append_transform(rnn.make_tensordict_primer())
    return gaussian(env, [rnn], "embedding", 6)


def deterministic(env):
    inputs, actions = sizes(env)
    return M.Actor(M.MLP(inputs, actions, num_cells=[8], activate_last_layer=True))


def greedy(env):
    """For one asset."""
    network = M.MLP(sizes(env)[0], env.action_spec.n, num_cells=[8])
    return M.QValueActor(network, in_keys=["observation"], action_space="categorical")


def chooser(env):
    """A choice for each asset."""
    inputs, assets = sizes(env)
    logits = TensorDictModule(
        M.MLP(inputs, (assets, 3), num_cells=[8]), ["observation"], ["logits"]
    )
    return M.ProbabilisticActor(
        logits, in_keys=["logits"], distribution_class=torch.distributions.Categorical
    )


def value(env):
    return M.ValueOperator(M.MLP(sizes(env)[0], 1, num_cells=[8]), in_keys=["observation"])


def q_value(env, outputs=1):
    network = M.MLP(sum(sizes(env)), outputs, num_cells=[8])
    return M.ValueOperator(network, in_keys=["observation", "action"])


LOSSES = {
    "ClipPPO": (gaussian, lambda actor, env: O.ClipPPOLoss(actor, value(env))),
    "A2C": (gaussian, lambda actor, env: O.A2CLoss(actor, value(env))),
    "Reinforce": (gaussian, lambda actor, env: O.ReinforceLoss(actor, value(env))),
    "LSTM": (recurrent, lambda actor, env: O.ClipPPOLoss(actor, value(env))),
    "SAC": (gaussian, lambda actor, env: O.SACLoss(actor, q_value(env))),
    "REDQ": (gaussian, lambda actor, env: O.REDQLoss(actor, q_value(env), num_qvalue_nets=3)),
    "CrossQ": (gaussian, lambda actor, env: O.CrossQLoss(actor, q_value(env))),
    "TQC": (gaussian, lambda actor, env: O.TQCLoss(actor, q_value(env, 5))),
    "CQL": (gaussian, lambda actor, env: O.CQLLoss(actor, q_value(env))),
    "IQL": (gaussian, lambda actor, env: O.IQLLoss(actor, q_value(env), value(env))),
    "DDPG": (deterministic, lambda actor, env: O.DDPGLoss(actor, q_value(env))),
    "TD3": (deterministic, lambda actor, env: O.TD3Loss(actor, q_value(env), bounds=(-1, 1))),
    "DQN": (greedy, lambda actor, env: O.DQNLoss(actor, action_space="categorical")),
}


class Branching(nn.Linear):
    """It branches on a value, and so cannot be traced."""

    def forward(self, inputs):
        outputs = super().forward(inputs[..., :4]).tanh()
        return outputs if outputs[0, 0] > 0 else outputs / 2


def branching():
    return M.Actor(Branching(4, 2))
