"""The one deterministic rollout, and scoring a policy with it while it trains."""

import math
from collections.abc import Callable, Iterable
from functools import cached_property

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from trl_trading import keys, stats
from trl_trading.data import Period
from trl_trading.envs import SequentialEpisodes, TradingEnv
from trl_trading.envs.checks import check_finite
from trl_trading.envs.episodes import CalendarSchedule
from trl_trading.envs.transformed import set_training, trading_env, with_base_env
from trl_trading.losses.pathwise import wants_excess_returns
from trl_trading.policies.agent import Agent, AgentLike, as_agent
from trl_trading.transforms.rewards import excess_return, growth
from trl_trading.utils import progress
from trl_trading.utils.process import seeded

_DECISIONS_PER_PIECE = 126
_MAX_PIECES = 512
_MAX_STEPS = 10_000  # for envs with no time limit of their own


def play(
    env: EnvBase,
    agent: Agent,
    step: TensorDictBase,
    count: int | Iterable[int],
    watch: Callable[[TensorDictBase], object],
    resets: bool = False,
) -> None:
    """Take up to `count` steps from `step`. `watch` gets each, and returns true to stop.

    Args:
        resets: start a new episode where one ends. Otherwise an ended account stays, in cash.
    """
    with agent.evaluating():
        for _ in range(count) if isinstance(count, int) else count:
            taken = env.step(agent(step))
            # A discrete action hides a NaN that it was chosen from. Its log-probability does not.
            probes = (taken.get(key, None) for key in (keys.LOG_PROB, keys.ACTION_VALUE))
            for probe in taken.get("next").get(keys.CASH, None), *probes:
                if not (
                    probe is None or math.isfinite(probe if probe.numel() == 1 else probe.sum())
                ):
                    check_finite(taken.unsqueeze(1), env)
            if watch(taken):
                return
            step = env.maybe_reset(env.step_mdp(taken)) if resets else env.step_mdp(taken)


def start_episode(env: EnvBase, agent: Agent) -> TensorDictBase:
    agent.attach(env)
    return set_training(env, False).reset()


def run_episode(env: EnvBase, agent: AgentLike, bars: int | None = None) -> list[TensorDictBase]:
    """Return each step of a trading env's episode, or of its first `bars`."""
    agent, steps = as_agent(agent), list[TensorDictBase]()
    first = start_episode(env, agent)
    play(env, agent, first, _decisions(trading_env(env), bars), steps.append)
    return steps


def trade_episode(env: EnvBase, agent: AgentLike, bars: int | None = None) -> None:
    """Trade an episode, or its first `bars`, for what the env's blotter records of it.

    If the agent can plan its decisions, they go through the ledger in one call.
    """
    base, agent = trading_env(env), as_agent(agent)
    step, decisions = start_episode(env, agent), _decisions(base, bars)
    first = last = int(base.state.bar[0])
    for _ in range(decisions):
        last = base.schedule.next_after(last)
    bars = min(last - first, base.bars_left)
    bar = (
        base.state.bar + torch.arange(0, bars, base.schedule.multiple, device=base.device)[:, None]
    )
    with agent.evaluating():
        if (targets := agent.plan(env, bar)) is not None:
            if isinstance(base.schedule, CalendarSchedule):
                targets = targets.where(base.places_orders(bar))
            base.run(targets, bars, base.schedule.multiple)
            return
    play(env, agent, step, progress.counting("Back-test", decisions, "decisions"), lambda _: None)


def _decisions(env: TradingEnv, bars: int | None) -> int:
    rows = env.state.bar.numpy(force=True)
    return env.schedule.steps(rows, env.plan.length if bars is None else bars)


class Validation:
    """Scores a policy on `period`, cut into pieces that run as parallel accounts.

    Args:
        env: the training env, whose account and transforms are used.
        utility: from `[pieces, steps]` rewards and returns to a score; by default the mean reward.
    """

    def __init__(
        self,
        env: EnvBase,
        period: Period,
        utility: Callable[[Tensor, Tensor], Tensor] = lambda rewards, _: rewards.mean(),
    ) -> None:
        base = trading_env(env)
        decisions = (period.stop - period.start) // base.decide_every
        pieces = min(max(decisions // _DECISIONS_PER_PIECE, 1), _MAX_PIECES)
        self._training, self._utility = env, utility
        self._base = base.replace(
            period=period, episodes=SequentialEpisodes(pieces), num_envs=pieces
        )
        rows = slice(period.start, period.stop)
        self._steps_per_year = base.bars.bars_per_year_in(rows) / base.decide_every

    def __call__(self, policy: AgentLike) -> dict[str, float]:
        rewards, returns, excess = self._run(policy)
        gains = excess if wants_excess_returns(self._utility) else returns
        sharpe = stats.sharpe(excess.numpy(force=True), self._steps_per_year)
        return {
            "score": float(self._utility(rewards, gains)),
            "reward": float(rewards.mean()),
            "sharpe": math.nan if sharpe is None else sharpe,
        }

    def rewards(self, policy: AgentLike) -> Tensor:
        """Return the `[pieces, steps]` rewards."""
        return self._run(policy)[0]

    def _run(self, policy: AgentLike) -> tuple[Tensor, ...]:
        rewards, returns, excess = [], [], []
        base = self._base.replace()  # so that nothing is remembered from the last time
        for step in run_episode(with_base_env(self._training, base), policy):
            after = step.get("next")
            rewards.append(after.get(keys.REWARD).float() * ~step.get(keys.TERMINATED))
            returns.append(growth(step, after) - 1)
            excess.append(excess_return(base.market, step, after))
        return tuple(torch.cat(each, -1) for each in (rewards, returns, excess))


class EpisodeReturn:
    """Plays one deterministic episode in each copy of an env, always from the same seeds.

    Args:
        env: the training env, whose transforms are used.
        make: gives an env like the one under them.
    """

    def __init__(self, env: EnvBase, make: Callable[[], EnvBase], seed: int) -> None:
        self._training, self._make, self._seed = env, make, seed

    @cached_property
    def base(self) -> EnvBase:
        return self._make().eval()

    def play(self, policy: AgentLike) -> TensorDictBase:
        """Return the `[episodes, time]` steps. Their "mask" is false after an episode's end."""
        env, agent, steps = with_base_env(self._training, self.base), as_agent(policy), []
        running = torch.ones(*env.batch_size, 1, dtype=torch.bool, device=env.device)

        def add(taken: TensorDictBase) -> bool:
            nonlocal running
            steps.append(taken.clone().set("mask", running))
            running = running & ~taken.get(("next", keys.DONE))
            return not running.any()

        with seeded(self._seed, env.device), torch.no_grad():
            env.set_seed(self._seed)
            play(env, agent, start_episode(env, agent), _MAX_STEPS, add, resets=True)
        shared = set.intersection(*(set(step.keys(True, True)) for step in steps))
        return torch.stack([step.select(*shared) for step in steps], 1)

    def score(
        self, policy: AgentLike, utility: Callable[[Tensor, Tensor], Tensor]
    ) -> dict[str, float]:
        """Score a policy by the utility of an episode: by default, that is its mean return."""
        steps = self.play(policy)
        rewards = (steps["next", keys.REWARD] * steps["mask"])[..., 0].double()
        score = utility(rewards, rewards) * rewards.shape[1]
        total = float(rewards.sum())
        return {
            "score": float(score),
            "reward": total / int(steps["mask"].sum()),
            "return": total / len(steps),
        }
