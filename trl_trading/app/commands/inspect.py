"""`inspect`: one episode without learning."""

from pathlib import Path

import pandas as pd
import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_trading import keys, storage
from trl_trading.app import console
from trl_trading.app.assembly import parts
from trl_trading.app.assembly.process import isolated
from trl_trading.app.config.compose import Config
from trl_trading.app.stored.policy_folder import SavedPolicy
from trl_trading.app.stored.restore import on_test_period
from trl_trading.app.work.backtesting import optional_output
from trl_trading.envs import derive
from trl_trading.envs.wrapping import trading_env
from trl_trading.errors import UserError
from trl_trading.evaluation import result
from trl_trading.evaluation.backtest import result_of
from trl_trading.evaluation.rollout import play
from trl_trading.policies import Specs
from trl_trading.policies.record import TrainingRecord
from trl_trading.transforms import Overlay, Penalty, PotentialShaping, Reward

_SHOWN = (Overlay, Penalty, PotentialShaping, Reward)  # may differ from a saved policy's own
_SHOWN_ENTRIES = 6


def command(config: Config, run: str | None, steps: int) -> None:
    """Random actions on a training episode, or a saved policy on its test period."""
    if not isinstance(steps, int) or steps < 1:
        raise UserError(f"steps={steps} is not valid: it should be a whole number from 1.")
    with optional_output(config, "steps.csv") as folder:
        _inspect(config, run, steps, folder)


def _inspect(config: Config, run: str | None, steps: int, folder: Path | None) -> None:
    with isolated(config.seed, config.threads, parts.make_device(config.device)):
        if run is None:
            policy, env = None, parts.make_env(config)
        else:
            policy, env = on_test_period(SavedPolicy.open(Path(run)), config, changeable=_SHOWN)
        env = derive(env, num_envs=1, record=True, seed=config.seed)
        episode: TensorDictBase = torch.cat(list(play(env, policy or env.rand_action))).cpu()
        base = trading_env(env)
        outcome = result_of(base, TrainingRecord(), judged=False)
    bars = base.bars
    times = pd.Index([bars.label(bar) for bar in episode[keys.BAR].tolist()], name="decided at")
    console.data(base.market)
    who = "random actions" if run is None else "the saved policy"
    console.say(f"\nWhat the policy sees, over {len(episode):,} decisions with {who}:")
    console.table(_observations(episode, Specs.of(env)))
    console.say(f"\nThe first decisions, on {_listed(list(bars.assets))}:")
    console.table(_decisions(episode[:steps]).set_axis(times[:steps]))
    assert base.journal is not None
    orders = base.journal.track().orders
    orders = orders[orders["step"] < steps * base.decide_every].set_index("time")
    console.say("\nTheir orders:" if len(orders) else "\nThey placed no orders.")
    if len(orders):
        shown = orders[["asset", "ordered", "quantity", "price", "cost", "reason"]]
        shown = shown.set_axis(shown.index.astype(str)).rename(columns={"quantity": "filled"})
        console.table(shown.map(lambda v: v if isinstance(v, str) else f"{v + 0:,.6g}"))
    console.result("The whole episode", outcome)
    if folder:
        with storage.staging(folder) as stage:
            outcome.write(stage)
            _flat(episode, Specs.of(env)).set_axis(times.rename("time")).to_csv(stage / "steps.csv")
        console.say(f"\nWrote {folder}.")


def _observations(episode: TensorDictBase, specs: Specs) -> pd.DataFrame:
    rows = {}
    for key, shape in specs.observations.items():
        value = episode[key].float()
        figures = (value.mean(), value.std(correction=0), value.min(), value.max())
        rows[str(key)] = [str(list(shape)), *(f"{figure:.3g}" for figure in figures)]
    columns = ["shape", "mean", "deviation", "least", "most"]
    return pd.DataFrame.from_dict(rows, orient="index", columns=columns)


def _decisions(steps: TensorDictBase) -> pd.DataFrame:
    actions = steps[keys.ACTION].tolist()
    return pd.DataFrame(
        {
            "action": [_listed([f"{entry:.2g}" for entry in action]) for action in actions],
            "reward": [f"{v:+.4g}" for v in steps["next", keys.REWARD][:, 0]],
            "cash after": [f"{v:z,.2f}" for v in steps["next", keys.CASH][:, 0]],
            "equity after": [f"{v:,.2f}" for v in steps["next", keys.EQUITY][:, 0]],
        }
    )


def _flat(episode: TensorDictBase, specs: Specs) -> pd.DataFrame:
    """Every number of every step: a column per entry, named by key and flat index."""

    def columns(name: object, value: Tensor) -> pd.DataFrame:
        return pd.DataFrame(value.reshape(len(value), -1).numpy()).add_prefix(f"{name}_")

    seen = [columns(key, episode[key]) for key in (*specs.observations, keys.ACTION)]
    after = {key: episode["next", key][:, 0].numpy() for key in (keys.REWARD, keys.EQUITY)}
    return pd.concat([pd.DataFrame(after), *seen], axis="columns").rename(columns=result.as_text)


def _listed(items: list[str]) -> str:
    return " ".join(items[:_SHOWN_ENTRIES]) + " ..." * (len(items) > _SHOWN_ENTRIES)
