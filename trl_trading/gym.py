"""The trading env as a gymnasium env. Importing this registers `trl_trading/Trading-v0`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from tensordict import TensorDictBase
from torchrl.envs import EnvBase, Transform

from trl_trading import keys
from trl_trading.envs.transformed import trading_env
from trl_trading.errors import UserError
from trl_trading.evaluation import Result
from trl_trading.evaluation.backtest import backtest_agent
from trl_trading.experiment.experiment import Data, Experiment
from trl_trading.experiment.key_sets import ENV, JUDGING, check_keys
from trl_trading.experiment.overrides import key_of
from trl_trading.experiment.result_folder import write_result
from trl_trading.experiment.run_folder import optional_output
from trl_trading.policies import Specs
from trl_trading.policies.agent import as_agent
from trl_trading.reporting.pages import backtest_report
from trl_trading.reporting.render import EpisodeRenderer
from trl_trading.stats.verdict import Caveats
from trl_trading.tasks.base import env_of
from trl_trading.tasks.trading.audit import audit_before_training
from trl_trading.tasks.trading.references import make_references

__all__ = ["TradingGym", "TradingVectorGym", "backtest"]
_LARGEST = 1e30  # gymnasium wants finite bounds
_METADATA: dict[str, Any] = {"render_modes": ["rgb_array"], "render_fps": 10}


class _View:
    """Flattens an env's observations into one vector, and scales continuous actions to [-1, 1]."""

    def __init__(self, env: EnvBase) -> None:
        self.env, self.base, self.specs = env, trading_env(env), Specs.of(env)
        size = sum(int(np.prod(shape)) for shape in self.specs.observations.values())
        self.observations = spaces.Box(-_LARGEST, _LARGEST, (size,))
        choices, entries = self.specs.choices, self.specs.actions
        self.actions: spaces.Space = spaces.Box(-1, 1, (entries,))
        if choices is not None:
            several = spaces.MultiDiscrete([choices] * entries)
            self.actions = several if entries > 1 else spaces.Discrete(choices)

    def observe(self, step: TensorDictBase) -> np.ndarray:
        values = [step.get(key).reshape(len(step), -1).float() for key in self.specs.observations]
        return torch.cat(values, 1).numpy(force=True)

    def info(self, step: TensorDictBase) -> dict[str, np.ndarray]:
        """Return `bar`, the row of the data, and `equity`, the account's value at its close."""
        return {key: step[key].numpy(force=True).flatten() for key in (keys.BAR, keys.EQUITY)}

    def act(self, step: TensorDictBase, action: Any) -> TensorDictBase:
        try:
            values, specs = np.asarray(action, dtype=float), self.specs
        except (TypeError, ValueError):
            raise UserError(f"{action!r} is not an array. Return the action alone.") from None
        is_valid = np.isin(values, range(specs.choices)) if specs.choices else np.isfinite(values)
        if values.size != len(step) * specs.actions or not is_valid.all():
            raise UserError(f"The action {action} is not of {self.actions}. Check the agent.")
        values = values.reshape(len(step), -1)
        if specs.discrete:
            return step.set(keys.ACTION, self.base.market.tensor(values).long())
        low, high = np.array(specs.low), np.array(specs.high)
        values = (high + low) / 2 + values.clip(-1, 1) * (high - low) / 2
        return step.set(keys.ACTION, self.base.market.tensor(values))


class _Accounts(_View):
    """What the single and the vector env share."""

    def __init__(
        self,
        count: int,
        render_mode: str | None,
        overrides: Sequence[str] = (),
        split: str = "train",
        bars: Data = None,
        transforms: Sequence[Transform] = (),
    ) -> None:
        if render_mode not in (None, *_METADATA["render_modes"]):
            raise UserError(f"render_mode={render_mode!r} is not supported. Use 'rgb_array'.")
        experiment = _experiment(overrides, bars, transforms, f"env.num_envs={count}")
        audit_before_training(experiment)
        super().__init__(env_of(experiment, split))
        self.step = self.env.reset()
        self.renderers = [EpisodeRenderer(self.base.bars) for _ in range(count * bool(render_mode))]

    def restart(self, random: np.random.Generator, options: dict[str, Any] | None) -> None:
        if options:
            raise UserError("reset takes no options. Give the env overrides when you make it.")
        self.env.set_seed(int(random.integers(2**62)))
        self.step = self.env.reset()
        self._record_frame()

    def advance(self, action: Any, ended: np.ndarray) -> list[np.ndarray]:
        """Step the accounts, resetting the `ended` ones; return reward, terminated, truncated."""
        self._restart(ended)  # only so that they have bars left to step through
        with torch.no_grad():
            done = self.env.step(self.act(self.step, action))
        self.step = self.env.step_mdp(done)
        self._restart(ended)
        self._record_frame()
        names = (keys.REWARD, keys.TERMINATED, keys.TRUNCATED)
        return [done["next", name].numpy(force=True)[:, 0] * ~ended for name in names]

    def _restart(self, ended: np.ndarray) -> None:
        if ended.any():
            which = self.base.market.tensor(ended[:, None])
            self.step = self.env.reset(self.step.set(keys.RESET, which))

    def _record_frame(self) -> None:
        for index, renderer in enumerate(self.renderers):
            state, is_first = self.base.state, bool(self.step[keys.IS_INIT][index])
            weights = state.weights[index].numpy(force=True)
            renderer.add(int(state.bar[index]), float(state.equity[index]), weights, is_first)


class TradingGym(gymnasium.Env):
    """One account as a gymnasium env. Takes `overrides` and `make_env`'s other arguments."""

    metadata = _METADATA

    def __init__(self, render_mode: str | None = None, **options: Any) -> None:
        self.render_mode, self._accounts = render_mode, _Accounts(1, render_mode, **options)
        self.observation_space = self._accounts.observations
        self.action_space = self._accounts.actions

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._accounts.restart(self.np_random, options)
        return self._seen()

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        reward, terminated, truncated = self._accounts.advance(action, np.zeros(1, dtype=bool))
        observation, info = self._seen()
        return observation, reward.item(), terminated.item(), truncated.item(), info

    def render(self) -> Any:
        return self._accounts.renderers[0].draw() if self.render_mode else None

    def _seen(self) -> tuple[np.ndarray, dict[str, Any]]:
        accounts = self._accounts
        info = {name: values.item() for name, values in accounts.info(accounts.step).items()}
        return accounts.observe(accounts.step)[0], info


class TradingVectorGym(VectorEnv):
    """`num_envs` accounts as a vector env. An account that has ended resets on the next step."""

    def __init__(self, num_envs: int = 1, render_mode: str | None = None, **options: Any) -> None:
        self.metadata = _METADATA | {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.num_envs, self.render_mode = num_envs, render_mode
        self._accounts = accounts = _Accounts(num_envs, render_mode, **options)
        self._ended = np.zeros(num_envs, dtype=bool)
        self.single_observation_space = accounts.observations
        self.single_action_space = accounts.actions
        self.observation_space = batch_space(accounts.observations, num_envs)
        self.action_space = batch_space(accounts.actions, num_envs)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._accounts.restart(self.np_random, options)
        self._ended[:] = False
        return self._seen()

    def step(self, actions: Any) -> tuple[np.ndarray, Any, Any, Any, dict[str, Any]]:
        reward, terminated, truncated = self._accounts.advance(actions, self._ended)
        self._ended = terminated | truncated
        observations, info = self._seen()
        return observations, reward, terminated, truncated, info

    def render(self) -> Any:
        return tuple(renderer.draw() for renderer in self._accounts.renderers) or None

    def _seen(self) -> tuple[np.ndarray, dict[str, Any]]:
        accounts = self._accounts
        info = accounts.info(accounts.step)
        masks = {f"_{name}": np.ones(self.num_envs, dtype=bool) for name in info}
        return accounts.observe(accounts.step), info | masks


def backtest(
    agent: Callable[[np.ndarray], Any],
    *overrides: str,
    bars: Data = None,
    transforms: Sequence[Transform] = (),
) -> Result:
    """Back-test a function from observation to action on the test period, beside the baselines.

    Args:
        overrides: the overrides of the agent's training env. "out=..." saves the result.
    """
    if not all(isinstance(each, str) for each in overrides):
        raise UserError("Give each override by itself, as in backtest(agent, *overrides).")
    out = [each for each in overrides if key_of(each) == "out"]
    experiment = _experiment(
        [word for word in overrides if word not in out], bars, transforms, *out
    )
    with optional_output(config := experiment.config) as folder:
        warnings, env = audit_before_training(experiment), env_of(experiment, "test")
        view = _View(env)
        acting = as_agent(lambda step: view.act(step, agent(view.observe(step)[0])))
        outcome = backtest_agent(acting, env, view.base.period, make_references(experiment))
        outcome = replace(outcome, caveats=outcome.caveats | Caveats(warnings))
        if folder is not None:
            write_result(
                outcome, folder, config, backtest_report(f"Back-test in {folder.name}", outcome)
            )
    return outcome


def _experiment(
    overrides: Sequence[str], bars: Data, transforms: Sequence[Transform], *own: str
) -> Experiment:
    if isinstance(overrides, str):
        raise UserError(f"overrides should be a list. Write overrides=[{overrides!r}].")
    check_keys("Trading-v0", overrides, (ENV | JUDGING | {"audit"}) - {"seed", "out"})
    return Experiment.compose(None, [*overrides, *own], bars, transforms)


gymnasium.register(
    "trl_trading/Trading-v0",
    entry_point=f"{__name__}:TradingGym",
    vector_entry_point=f"{__name__}:TradingVectorGym",
)
