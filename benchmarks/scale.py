"""How speed and memory change with the bars, the assets and the threads.

python -m benchmarks.scale
"""

import subprocess
import sys
import time
from functools import partial
from statistics import median

import torch

import trl_trading as tt
from benchmarks import work


def interleaved(*jobs, repeats=3):
    rounds = [[job() for job in jobs] for _ in range(repeats + 1)]
    return [median(each) for each in zip(*rounds[1:], strict=True)]


def stepping(*overrides):
    """A function that gives the milliseconds of a step, and the MB of the env's tables."""
    env = tt.make_env(tt.compose(*work.NOISE, *overrides))
    rate = partial(work.steps_of, env, 30)
    rate()
    held = [v for part in (env.market, *env.transform) for v in vars(part).values()]
    size = sum(each.untyped_storage().nbytes() for each in held if torch.is_tensor(each))
    return lambda: 1000 * env.num_envs / rate(), size / 1e6


def answer_seconds(*arguments):
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "trl_trading", *arguments], capture_output=True)
    return time.perf_counter() - started


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name, chosen in {
        "the default run": ("frames=32768",),
        "PPO on 30 assets": (*work.PPO, "frames=32768"),
        "with layers of 512": (*work.PPO, "frames=8192", "policy.hidden=[512,512]"),
    }.items():
        one, two = interleaved(
            *(partial(work.frames, *chosen, f"threads={n}") for n in (1, 2)), repeats=2
        )
        print(f"Two threads against one, {name}: {two / one:.2f}", flush=True)
    for arguments in ["--help"], ["train", "env.fee=-1"]:
        print(f"{' '.join(arguments)}: {interleaved(partial(answer_seconds, *arguments))[0]:.2f} s")
    stepping()
    markets = [(f"data.bars={bars}",) for bars in (2000, 2_000_000)]
    markets += [("data.bars=2000", f"data.num_assets={assets}") for assets in (30, 300, 3000)]
    timers, memory = zip(*(stepping(*each) for each in markets), strict=True)
    for market, step, size in zip(markets, interleaved(*timers), memory, strict=True):
        print(f"{' '.join(market)}: {step:.2f} ms a step, {size:.1f} MB", flush=True)
