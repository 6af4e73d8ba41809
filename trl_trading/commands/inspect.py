"""The `inspect` command."""

import os
from dataclasses import dataclass

import numpy as np
import pandas as pd
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from trl_trading import keys
from trl_trading.commands._command import command
from trl_trading.envs.trading import TradingEnv
from trl_trading.envs.transformed import derive, trading_env
from trl_trading.evaluation.backtest import result_of
from trl_trading.evaluation.references import References
from trl_trading.evaluation.result import RESULT_FILES, Result, escape_formula
from trl_trading.evaluation.runner import run_episode
from trl_trading.experiment.experiment import Experiment, Source
from trl_trading.experiment.key_sets import ENV, SAVED, check_keys
from trl_trading.experiment.run_folder import named_folder, optional_output
from trl_trading.policies.agent import TrainingRecord
from trl_trading.policies.specs import Specs
from trl_trading.reporting.pages import episode_report
from trl_trading.reporting.sentences import describe_market
from trl_trading.tasks.base import env_of, make_task
from trl_trading.transforms.overlays import Overlay
from trl_trading.transforms.rewards import Penalty, PotentialShaping, Reward
from trl_trading.utils import progress, storage
from trl_trading.utils.options import Count

_SHOWN_ENTRIES = 6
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


@command(ENV, ignored=("data.index", "env.num_envs"), shell={"cfg": "run"})
def inspect(cfg: Source = None, *overrides: str, steps: Count = 5) -> Inspection:
    """Run an episode without learning, and show its observations, actions, fills and rewards.

    It takes random actions on a training episode, or runs a saved policy on its test period.

    Args:
        cfg: a run folder, or in Python a config; by default the defaults.
        steps: the number of decisions to print.

    Examples:
        inspect data.path=prices.csv
        inspect run=runs/first steps=10
    """
    if isinstance(cfg, str | os.PathLike):
        check_keys("inspect run=", overrides, SAVED | {"data.test_start", "transforms.reward"})
    experiment = Experiment.of(cfg, overrides)
    found = _episode(experiment)
    _show(found, "random actions" if experiment.run is None else "the saved policy", steps)
    if experiment.config.out is not None:
        progress.say(f"\nWrote {named_folder(experiment.config)}.")
    return found


def _show(found: Inspection, who: str, steps: int) -> None:
    def abridged(items: list[str]) -> str:
        return " ".join(items[:_SHOWN_ENTRIES]) + (" ..." if len(items) > _SHOWN_ENTRIES else "")

    progress.say(f"\nWhat the policy sees, over {len(found.decisions):,} decisions with {who}:")
    progress.show(found.observations.map(lambda v: v if isinstance(v, str) else f"{v:.3g}"))
    progress.say(f"\nThe first decisions, on {abridged(list(found.result.weights.columns))}:")
    first = found.decisions[:steps]
    shown = {
        "action": [
            abridged([f"{entry:.2g}" for entry in np.ravel(row)]) for row in first["action"]
        ],
        "reward": first["reward"].map("{:+.4g}".format),
        "cash after": first["cash"].map("{:z,.2f}".format),
        "equity after": first["equity"].map("{:,.2f}".format),
    }
    progress.show(pd.DataFrame(shown, first.index))
    orders = found.orders[found.orders["decision"] < steps].drop(columns="decision")
    progress.say("\nTheir orders:" if len(orders) else "\nThey placed no orders.")
    if len(orders):
        progress.show(orders.map(lambda v: v if isinstance(v, str) else f"{v + 0:,.6g}"))
    progress.show(episode_report(found.result))


def _episode(experiment: Experiment) -> Inspection:
    config, policy = experiment.config, None
    with optional_output(config, (*RESULT_FILES, "steps.csv")) as folder, experiment.isolated():
        if experiment.run is None:
            env = env_of(experiment, "train")
        else:
            env = make_task(experiment).make_env(
                "test", experiment.restored_transforms(_CHANGEABLE)
            )
            policy = experiment.saved.agent(env, experiment.untrained)
        env = derive(env, num_envs=1, record=True, seed=config.seed)
        episode = TensorDict.cat(list(run_episode(env, policy or env.rand_action))).cpu()
        base = trading_env(env)
        specs = Specs({}, ()) if config.strategy else Specs.of(env)
        result = result_of(base, TrainingRecord(), References(), with_verdict=False)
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
