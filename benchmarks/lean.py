"""What each of our shorter versions of a TorchRL class saves of a whole training run.

python -m benchmarks.lean
"""

import time
from contextlib import nullcontext
from statistics import median
from unittest.mock import patch

from torchrl.objectives import SACLoss

from benchmarks.common import job
from trl_trading.envs.transformed import TransformedTradingEnv
from trl_trading.losses.sac import FastSACLoss

WITH_TORCHRLS = {
    "the SAC loss": ("sac", lambda: patch.object(FastSACLoss, "forward", SACLoss.forward)),
    "the env's step": ("ppo", lambda: patch.object(TransformedTradingEnv, "_fast_path", None)),
}


def seconds(loss, patched):
    """Processor time of a tenth of the default run, with a tenth of its validations."""
    frames = {"ppo": 100_000, "sac": 50_000}[loss]
    with patched(), job(f"loss={loss}", f"frames={frames}", f"validate_every={frames // 2}") as run:
        started = time.process_time()
        run.trainer.run()
        return time.process_time() - started


if __name__ == "__main__":
    print("| ours | saves |\n| --- | --- |")
    for name, (loss, theirs) in WITH_TORCHRLS.items():
        ratios = [seconds(loss, nullcontext) / seconds(loss, theirs) for _ in range(6)]
        print(f"| {name} | {1 - median(ratios[1:]):.0%} |", flush=True)
