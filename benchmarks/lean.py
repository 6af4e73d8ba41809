"""What each of our shorter versions of a TorchRL class saves of a whole training run.

python -m benchmarks.lean
"""

import time
from functools import partial
from statistics import median
from unittest.mock import patch

from torchrl.collectors import Collector
from torchrl.objectives import SACLoss

from benchmarks.common import job
from trl_trading.collectors.base import ExternalCollector, Single
from trl_trading.envs.transformed import TransformedTradingEnv
from trl_trading.losses.sac import FastSACLoss
from trl_trading.policies import linear


def torchrls_collector(config, env, policy, steps):
    frames = steps * env.batch_size.numel()
    options = {"trust_policy": True, "auto_register_policy_transforms": False}
    return ExternalCollector(Collector(env, policy, frames_per_batch=frames, **options))


def training(loss, frames, *more):
    """Processor time of a tenth of the default run, with a tenth of its validations."""
    with job(f"loss={loss}", f"frames={frames}", f"validate_every={frames // 2}", *more) as run:
        started = time.process_time()
        run.trainer.run()
        return time.process_time() - started


PPO, SAC = partial(training, "ppo", 100_000), partial(training, "sac", 50_000)
STEP = (TransformedTradingEnv, "_fast_path", None)
# By name: the work, and the attribute that gives TorchRL's or torch's own version.
CASES = {
    "the SAC loss, in `sac`": (SAC, (FastSACLoss, "forward", SACLoss.forward)),
    "the env's step, in `ppo`": (PPO, STEP),
    "the collector, in `ppo`": (PPO, (Single, "open", torchrls_collector)),
}
if linear._PREFERS_ONEDNN:
    WIDE = partial(training, "sac", 10_000, "policy.hidden=[256,256]")  # narrow layers skip it
    CASES["the oneDNN layer, in a wide `sac`"] = (WIDE, (linear, "_PREFERS_ONEDNN", False))

if __name__ == "__main__":
    print("| ours | saves |\n| --- | --- |")
    for name, (work, theirs) in CASES.items():
        ratios = [work() / patch.object(*theirs)(work)() for _ in range(6)]
        print(f"| {name} | {1 - median(ratios[1:]):.0%} |", flush=True)
