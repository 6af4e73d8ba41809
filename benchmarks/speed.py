"""Ours beside the peers on the same work, in turn, on one thread.

python -m benchmarks.speed [WORD] [--alone] [--device cuda] [--compile] [--accounts N]
"""

import argparse
from contextlib import ExitStack
from functools import partial
from statistics import median

import torch

from benchmarks import work
from benchmarks.common import peers
from benchmarks.limit import pathwise_limit, ppo_limit


def rows(finrl, torchtrade, vectorbt, args):
    """The name of each work, our rate, the peer's name and its rate."""
    on = (f"device={args.device}", f"compile={args.compile}")
    for accounts in 256, 4096:
        ours = partial(work.env_steps, *work.ONE_ASSET, *on, f"env.num_envs={accounts}")
        theirs = partial(torchtrade, "env_steps", accounts=accounts)
        yield f"env steps, 1 asset, {accounts:,} accounts", ours, "TorchTrade", theirs
    many, env = (*on, f"env.num_envs={args.accounts}"), partial(finrl, "env_steps")
    ours = partial(work.env_steps, *work.SHARES, *many)
    yield f"env steps, 30 assets, {args.accounts:,} accounts", ours, "FinRL", env
    costly = partial(work.env_steps, *work.SHARES, *work.COSTLY, *many)
    yield "the same with shorts, leverage, spread and borrow fees", costly, "without them", ours
    two, one = (partial(work.kernel_steps, threads) for threads in (2, 1))
    yield "kernel steps on two threads, 4,096 accounts", two, "one thread", one
    theirs = partial(vectorbt, "weights_bars")
    yield "bars of a back-test of given weights, 30 assets", work.weights_bars, "vectorbt", theirs
    ours = partial(work.result_bars, *work.PPO, on[0])
    yield "bars of a whole result, with a network", ours, "FinRL", partial(finrl, "policy_steps")
    ppo, theirs = partial(work.frames, *work.PPO, *many), partial(finrl, "ppo_frames")
    yield "PPO frames", ppo, "FinRL", theirs
    yield "PPO frames", ppo, "the limit", partial(ppo_limit, args.accounts, 4, args.device)
    for width in 64, 256:
        ours, sb3 = (
            partial(work.sac_updates, width, on[0]),
            partial(finrl, "sac_updates", width=width),
        )
        yield f"SAC updates, layers of {width}", ours, "Stable-Baselines3", sb3
    pathwise = partial(work.frames, *work.PATHWISE, *work.COSTLY, *many)
    blind = partial(pathwise, "transforms.account=null")
    for name, ours, seen in ("", pathwise, 300), (", not seeing the account", blind, 240):
        limit = partial(pathwise_limit, args.accounts, seen, args.device)
        yield f"pathwise frames, with shorts and costs{name}", ours, "the limit", limit
    ours = partial(work.frames, *work.EXECUTION, *many)
    limit = partial(pathwise_limit, args.accounts, work.execution_inputs(), args.device, actions=1)
    yield "pathwise frames, on the execution env", ours, "the limit", limit


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("word", nargs="?", default="", help="only the work with this in its name")
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--accounts", type=int, default=1024, help="with 30 assets")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)
    print("| work, per second | ours | peer | its rate | ratio |\n" + "| --- " * 5 + "|")
    with ExitStack() as stack:
        askers = [
            (lambda *_, **__: torch.nan) if args.alone else stack.enter_context(peers(name))
            for name in ("finrl", "torchtrade", "vectorbt")
        ]
        for name, ours, peer, theirs in rows(*askers, args):
            if args.word in name:
                rounds = [(ours(), theirs()) for _ in range(args.repeats + 1)]
                mine, other = map(median, zip(*rounds[1:], strict=True))  # the first warms up
                figures = f"{mine:,.0f} | {peer} | {other:,.0f} | {mine / other:.3g}"
                print(f"| {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
