"""Running one episode without learning, to see what a policy observes and does."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from trl_trading import keys, progress, storage
from trl_trading.artifacts.policy import SavedPolicy
from trl_trading.artifacts.restore import restore_for_test
from trl_trading.config.builders import config_env, make_device
from trl_trading.config.schema import Config
from trl_trading.envs.trading import TradingEnv
from trl_trading.envs.transformed import derive, trading_env
from trl_trading.evaluation.backtest import result_of
from trl_trading.evaluation.references import References
from trl_trading.evaluation.result import Result, escape_formula
from trl_trading.evaluation.runner import run_episode
from trl_trading.policies.policy import TrainingRecord
from trl_trading.policies.specs import Specs
from trl_trading.process import isolated
from trl_trading.reporting.sentences import describe_market
from trl_trading.strategies.agents import StrategyAgent
from trl_trading.transforms.overlays import Overlay
from trl_trading.transforms.rewards import Penalty, PotentialShaping, Reward
from trl_trading.workflows.backtest import optional_output

_CHANGEABLE = (Overlay, Penalty, PotentialShaping, Reward)  # may differ from a saved policy's own


@dataclass(frozen=True)
class Inspection:
    """One episode.

    Attributes:
        observations: the shape, mean, standard deviation and range of each observation.
        decisions: each `action`, with the `reward`, `cash` and `equity` that followed it.
        orders: every order, filled or not, with the number of its `decision`.
    """

    observations: pd.DataFrame
    decisions: pd.DataFrame
    orders: pd.DataFrame
    result: Result

    def __repr__(self) -> str:
        return f"Inspection({len(self.decisions):,} decisions, {self.result!r})"


def inspect_episode(config: Config, run: Path | None) -> Inspection:
    """Take random actions on a training episode, or run a saved policy on its test period."""
    with (
        optional_output(config, "steps.csv") as folder,
        isolated(config.seed, config.threads, make_device(config.device)),
    ):
        if run is None:
            policy, env = None, config_env(config)
        else:
            policy, env = restore_for_test(SavedPolicy.open(run), config, changeable=_CHANGEABLE)
        env = derive(env, num_envs=1, record=True, seed=config.seed)
        episode = TensorDict.cat(list(run_episode(env, policy or env.rand_action))).cpu()
        base = trading_env(env)
        specs = Specs({}, ()) if isinstance(policy, StrategyAgent) else Specs.of(env)
        result = result_of(base, TrainingRecord(), References(), judged=False)
        times = pd.Index([base.bars.label(bar) for bar in episode[keys.BAR].tolist()])
        if folder is not None:
            with storage.staging(folder) as stage:
                result.write(stage)
                _flat(episode, specs).set_axis(times.rename("time")).to_csv(stage / "steps.csv")
    progress.say(describe_market(base.market))
    decisions = {key: episode["next", key][:, 0] for key in (keys.REWARD, keys.CASH, keys.EQUITY)}
    return Inspection(
        _observations(episode, specs),
        pd.DataFrame(
            {k: v.tolist() for k, v in ({keys.ACTION: episode[keys.ACTION]} | decisions).items()},
            times.rename("decided at"),
        ),
        _orders(base, episode[keys.BAR]),
        result,
    )


def _observations(episode: TensorDictBase, specs: Specs) -> pd.DataFrame:
    rows = {}
    for key, shape in specs.observations.items():
        value = episode[key].float()
        figures = (value.mean(), value.std(correction=0), value.min(), value.max())
        rows[str(key)] = [str(list(shape)), *map(float, figures)]
    columns = ["shape", "mean", "deviation", "least", "most"]
    return pd.DataFrame.from_dict(rows, orient="index", columns=columns)


def _orders(env: TradingEnv, decided: Tensor) -> pd.DataFrame:
    assert env.blotter is not None
    orders = env.blotter.track().real_orders(env.market)
    decision = (decided - decided[0]).numpy().searchsorted(orders["step"], "right") - 1
    orders = orders.assign(decision=decision, filled=orders["quantity"])
    orders = orders.set_index(orders["time"].astype(str))
    return orders[["decision", "asset", "ordered", "filled", "price", "cost", "reason"]]


def _flat(episode: TensorDictBase, specs: Specs) -> pd.DataFrame:
    """Put every number of every step into a column, named by key and flat index."""

    def columns(name: object, value: Tensor) -> pd.DataFrame:
        return pd.DataFrame(value.reshape(len(value), -1).numpy()).add_prefix(f"{name}_")

    seen = [columns(key, episode[key]) for key in (*specs.observations, keys.ACTION)]
    after = {key: episode["next", key][:, 0].numpy() for key in (keys.REWARD, keys.EQUITY)}
    return pd.concat([pd.DataFrame(after), *seen], axis="columns").rename(columns=escape_formula)
