"""Training on a gymnasium env of the user's."""

import sys
from importlib import import_module

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch.utils._python_dispatch import TorchDispatchMode

from trl_trading.envs import Gym
from trl_trading.envs.gymnasium import action_recorders


class Echo(gymnasium.Env):
    """It observes its last action."""

    def __init__(self, space):
        self.action_space = self.observation_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sent = []
        return self.observation_space.sample(), {}

    def step(self, action):
        self.sent.append(np.asarray(action).tolist())
        return action, 0.0, False, False, {}


@pytest.fixture
def echo(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Echo-v0", Echo, disable_env_checker=True)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    return lambda space: Gym(spec.id, 1, {"space": space}).make(0)


PAIRS = [[0, 2], [2, 0]], [[-1, 7], [1, 5]], [[1, 0, 0, 0, 0, 1], [0, 0, 1, 1, 0, 0]]


@pytest.mark.parametrize(
    ("space", "chosen", "sent", "seen"),
    [
        (spaces.Discrete(3, start=-1), [0, 1, 2], [-1, 0, 1], np.eye(3).tolist()),
        (spaces.MultiDiscrete([3, 3], start=[-1, 5]), *PAIRS),
        (spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Discrete(3, start=5)]), *PAIRS),
    ],
)
def test_discrete_spaces_count_from_their_start(echo, space, chosen, sent, seen):
    env, actions = echo(space), iter(torch.tensor(chosen))
    steps = env.rollout(len(chosen), lambda observation: next(actions)[None])
    (copy,) = action_recorders(env)
    assert copy.unwrapped.sent == sent and steps["next", "observation"][0].tolist() == seen
    copy.restore(copy.snapshot())
    assert copy.unwrapped.sent == sent


class Readable(TorchDispatchMode):
    """Lets tensors on the `meta` device be read and copied to the CPU, as ones."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        reads = operation.overloadpacket.__name__ in ("allclose", "equal", "_local_scalar_dense")
        if reads or kwargs.get("device") == torch.device("cpu"):
            args = [
                torch.ones_like(each, device="cpu") if getattr(each, "is_meta", False) else each
                for each in args
            ]
        return operation(*args, **kwargs)


def test_a_reset_mask_on_another_device_reaches_each_copy_on_the_cpu(monkeypatch):
    with Readable():
        env, devices = Gym("CartPole-v1", 2).make(0, "meta"), []
    for copy in env._envs:

        def reset(tensordict, plain=copy.reset):
            devices.append(tensordict["_reset"].device.type)
            return plain(tensordict)

        monkeypatch.setattr(copy, "reset", reset)
    with Readable():
        after = env.reset(TensorDict({"_reset": torch.ones(2, 1, dtype=torch.bool)}, [2], "meta"))
    assert devices == ["cpu", "cpu"] and after["observation"].is_meta


def test_a_folder_named_gym_is_not_taken_for_the_library(monkeypatch, tmp_path):
    (tmp_path / "gym").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "gym", raising=False)
    assert Gym("CartPole-v1", 2).make(0).rollout(3).shape == (2, 3)
    with pytest.raises(ModuleNotFoundError):  # TorchRL asks again at each function's first call
        import_module("gym")
