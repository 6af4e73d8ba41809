"""Env steps and PPO frames a second on 30 assets, beside FinRL's numpy env. One thread.

python -m benchmarks.speed [--alone] [--device cuda]
"""

import argparse
import time
from contextlib import nullcontext
from statistics import median

import torch

import trl_trading as tt
from benchmarks.common import job, peers

# Whole shares, and 8 features and 2 numbers of the account per asset: 300 in all.
WORK = (
    *("data=noise", "data.bars=3400", "data.num_assets=30", "data.features=[]"),
    *("env=shares", "env.cash=1e6", "transforms.window=null"),
    "transforms.indicators.names=[macd,boll_ub,boll_lb,rsi_30,cci_30,dx_30,close_30_sma,close_60_sma]",
)
PPO = ("loss.batch_size=1024", "loss.epochs=4", "policy.activation=tanh", "frames=131072")
DEFAULT_ENV = ("data=noise", "data.bars=3400", "data.features=[]")


def env_steps(*overrides, steps=300):
    """With random actions, fees, observations and resets."""
    env = tt.make_env(tt.compose(*overrides))
    step = env.reset()
    started = time.perf_counter()
    for _ in range(steps):
        _, step = env.step_and_maybe_reset(env.rand_action(step))
    step["equity"].sum().item()  # waits for a GPU
    return steps * env.num_envs / (time.perf_counter() - started)


def ppo_frames(*overrides):
    with job(*overrides) as built:
        built.trainer.validate = None
        built.trainer.run()
        return built.trainer.frames / built.trainer.seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)
    on = f"device={args.device}"
    work = {
        "env steps, 30 assets, 1,024 accounts": (
            lambda: env_steps(*WORK, on, "env.num_envs=1024"),
            "env_steps",
        ),
        "PPO frames, 30 assets": (lambda: ppo_frames(*WORK, *PPO, on), "ppo_frames"),
        "env steps, default env, 1 asset, 256 accounts": (
            lambda: env_steps(*DEFAULT_ENV, on),
            None,
        ),
    }
    print("| work, per second | ours | FinRL | ratio |\n| --- | --- | --- | --- |")
    with nullcontext() if args.alone else peers() as ask:
        for name, (ours, theirs) in work.items():
            rounds = [(ours(), ask and theirs and ask(theirs)) for _ in range(args.repeats + 1)]
            mine, others = zip(*rounds[1:], strict=True)  # the first round warms up
            peer = (
                f"{median(others):,.0f} | {median(mine) / median(others):.1f}" if others[0] else "|"
            )
            print(f"| {name} | {median(mine):,.0f} | {peer} |", flush=True)


if __name__ == "__main__":
    main()
