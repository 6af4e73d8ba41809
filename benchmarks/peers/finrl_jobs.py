"""FinRL and Stable-Baselines3, in their own environment: a job per line in, a figure out."""

import importlib.util
import json
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO, SAC

ASSETS, FEATURES, BARS = 30, 8, 2000


def finrl_env():
    """FinRL's fastest env. Its file is loaded alone, since the package imports a broker's API."""
    package = Path(importlib.util.find_spec("finrl").submodule_search_locations[0])
    file = package / "meta" / "env_stock_trading" / "env_stocktrading_np.py"
    spec = importlib.util.spec_from_file_location("finrl_env", file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    rng = np.random.default_rng(0)
    config = {
        "price_array": 100 * np.exp(rng.normal(0, 0.01, (BARS, ASSETS)).cumsum(0)),
        "tech_array": rng.normal(size=(BARS, ASSETS * FEATURES)),
        "turbulence_array": np.zeros(BARS),
        "if_train": True,
    }
    return module.StockTradingEnv(config)


def env_steps(steps=6000):
    env, rng = finrl_env(), np.random.default_rng(0)
    env.reset()
    started = time.perf_counter()
    for _ in range(steps):
        if env.step(rng.uniform(-1, 1, ASSETS))[2]:
            env.reset()
    return steps / (time.perf_counter() - started)


def ppo_frames(frames=6144):
    model = PPO("MlpPolicy", finrl_env(), batch_size=1024, n_epochs=4, device="cpu")
    started = time.perf_counter()
    model.learn(frames)
    return model.num_timesteps / (time.perf_counter() - started)


def policy_steps(steps=1500):
    """A back-test as FinRL runs it: the trained network acts on one account."""
    env = finrl_env()
    model, (seen, _) = PPO("MlpPolicy", env, device="cpu"), env.reset()
    started = time.perf_counter()
    for _ in range(steps):
        seen = env.step(model.predict(seen, deterministic=True)[0])[0]
    return steps / (time.perf_counter() - started)


def sac_updates(width, updates=100):
    layers = {"net_arch": [width, width]}
    model = SAC("MlpPolicy", finrl_env(), 1e-3, 4096, 2048, policy_kwargs=layers, device="cpu")
    model.learn(2048)
    started = time.perf_counter()
    model.train(updates, batch_size=256)
    return updates / (time.perf_counter() - started)


class Planted(gym.Env):
    """The planted market, seen as the signal and the position, with rewards times 100."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, signal, returns):
        self.signal, self.returns = signal, returns

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bar, self.held = int(self.np_random.integers(len(self.signal) - 253)), 0.0
        self.end = self.bar + 252
        return np.float32([self.signal[self.bar], 0]), {}

    def step(self, action):
        wanted, self.bar = float(action[0]), self.bar + 1
        reward = wanted * self.returns[self.bar] - 0.001 * abs(wanted - self.held)
        self.held = wanted
        seen = np.float32([self.signal[self.bar], wanted])
        return seen, 100 * reward, False, self.bar == self.end, {}


def planted_ppo(path, seed, target, most_frames=400_000):
    """Seconds of training until the score reaches `target`, and the best score if it never does."""
    data = np.load(path)
    model = PPO("MlpPolicy", Planted(data["signal"], data["returns"]), gamma=0.9, seed=seed)
    seconds, best = 0.0, 0.0
    while model.num_timesteps < most_frames and best < target:
        started = time.perf_counter()
        model.learn(4096, reset_num_timesteps=False)
        seconds += time.perf_counter() - started
        held, total = np.zeros(len(data["unseen"])), 0.0
        for signal in data["unseen"].T:
            wanted = model.predict(np.stack([signal, held], 1), deterministic=True)[0][:, 0]
            total += (0.001 * (wanted * signal - np.abs(wanted - held))).mean()
            held = wanted
        best = max(best, float(total / data["unseen"].shape[1] / data["optimum"]))
    return {"seconds": seconds, "frames": model.num_timesteps, "score": best}


if __name__ == "__main__":
    torch.set_num_threads(1)
    jobs = {
        job.__name__: job for job in (env_steps, policy_steps, ppo_frames, sac_updates, planted_ppo)
    }
    for line in sys.stdin:
        name, arguments = json.loads(line)
        print(json.dumps(jobs[name](**arguments)), flush=True)
