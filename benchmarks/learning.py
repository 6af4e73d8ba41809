"""Does each loss learn? Medians over seeds, with the shipped defaults, on one thread.

python -m benchmarks.learning planted [LOSS ...]   scores against the known optimum
python -m benchmarks.learning race                 time to 0.9, beside Stable-Baselines3's PPO
python -m benchmarks.learning gym                  CartPole and Pendulum
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import planted
from benchmarks.common import job, peers
from trl_trading.data import Planted
from trl_trading.envs import Gym
from trl_trading.evaluation.runner import EpisodeReturn
from trl_trading.experiment.config import CONF

SEEDS = (0, 1, 2)
MARKET = ("data=planted", "env.short=true", "env.fee=0.001")
LOSSES = sorted(file.stem for file in (CONF / "loss").glob("*.yaml"))
DISCRETE, TAUGHT = ("dqn", "dqfd"), ("bc", "iql", "cql", "dqfd")


def settings(loss, folder, bars, threshold=0.44, discrete=False):
    """What a loss needs on the planted market: discrete actions, or the best rule to learn from."""
    discrete = discrete or loss in DISCRETE
    chosen = [f"loss={loss}", *["env=positions"] * discrete]
    if loss in TAUGHT:
        file = planted.write_demonstrations(Path(folder) / "shown.csv", bars, threshold, discrete)
        chosen.append(f"loss.demonstrations={file}")
    return chosen


def scores(losses):
    print("| loss | score | each seed | frames | seconds |\n| --- | --- | --- | --- | --- |")
    for name in losses or [*LOSSES, "sac:discrete"]:
        loss, _, discrete = name.partition(":")
        rows = []
        with tempfile.TemporaryDirectory() as folder:
            chosen = settings(loss, folder, Planted().load(), discrete=bool(discrete))
            for seed in SEEDS:
                with job(*MARKET, *chosen, f"seed={seed}") as run:
                    run.trainer.run()
                    score = planted.score(
                        run.ensemble.policy([run.ensemble.finish()]), run.trainer.env
                    )
                    rows.append((score, run.trainer.frames, run.trainer.seconds))
        score, frames, seconds = map(median, zip(*rows, strict=True))
        each = ", ".join(f"{row[0]:.2f}" for row in rows)
        print(f"| `{name}` | {score:.2f} | {each} | {frames:,} | {seconds:.0f} |", flush=True)


def race(target=0.9):
    """Seconds of training, without scoring, until the policy in hand first scores `target`."""
    bars, unseen = Planted().load().head(96_000), Planted(bars=50_000, seed=planted.UNSEEN_SEED)
    signal = unseen.load().array("signal").reshape(100, -1)
    optimum = planted.expected_return(planted.band_rule(signal, 0.44), signal, 0.001)
    returns = bars["close"].pct_change().fillna(0).to_numpy()[:, 0]
    # Both see the signal and the position alone.
    bare = (*MARKET, "loss=pathwise", "transforms.window=null", "transforms.indicators=null")
    with tempfile.TemporaryDirectory() as folder, peers() as ask:
        path = f"{folder}/market.npz"
        np.savez(
            path, signal=bars.array("signal")[:, 0], returns=returns, unseen=signal, optimum=optimum
        )
        for seed in SEEDS:
            with job(*bare, f"seed={seed}") as run:
                trainer = run.trainer
                trainer.validate = None
                for _ in trainer.rounds():
                    if (score := planted.score(trainer.learner.policy, run.trainer.env)) >= target:
                        break
            theirs = ask("planted_ppo", path=path, seed=seed, target=target)
            print(
                f"seed {seed}: pathwise {score:.2f} in {trainer.seconds:.1f} s; Stable-Baselines3 "
                f"{theirs['score']:.2f} in {theirs['seconds']:.1f} s, {theirs['frames']:,} frames; "
                f"ratio {theirs['seconds'] / trainer.seconds:.0f}",
                flush=True,
            )


def gym(work=(("CartPole-v1", "ppo", 100_000), ("Pendulum-v1", "sac", 20_000))):
    print("| env | loss | test return | each seed | frames | seconds |\n" + "| --- " * 6 + "|")
    for name, loss, frames in work:
        rows = []
        for seed in SEEDS:
            with job(
                "env=gym", f"env.id={name}", f"loss={loss}", f"frames={frames}", f"seed={seed}"
            ) as run:
                unseen = EpisodeReturn(run.trainer.env, partial(Gym(name, 100).make, 0), seed=1000)
                found = unseen.score(run.trainer.run(), lambda rewards, _: rewards.mean())
                rows.append((found["return"], run.trainer.seconds))
        score, seconds = map(median, zip(*rows, strict=True))
        each = ", ".join(f"{row[0]:.0f}" for row in rows)
        print(
            f"| {name} | `{loss}` | {score:.0f} | {each} | {frames:,} | {seconds:.0f} |", flush=True
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", choices=("planted", "race", "gym"))
    parser.add_argument("losses", nargs="*")
    args = parser.parse_args()
    {"planted": lambda: scores(args.losses), "race": race, "gym": gym}[args.which]()
