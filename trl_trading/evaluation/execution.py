"""Judging an execution agent: the usual schedules, each order's slippage, and the verdict."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from trl_trading import keys
from trl_trading.envs.execution import BP, ExecutionEnv, remaining, shares_of
from trl_trading.envs.transformed import unwrap
from trl_trading.evaluation.result import AGENT, escape_formula
from trl_trading.evaluation.runner import play, start_episode
from trl_trading.policies.agent import AgentLike, as_agent
from trl_trading.stats.significance import SIGNIFICANCE, Estimate, mean_estimate
from trl_trading.stats.verdict import Caveats, Verdict
from trl_trading.utils import storage

CURVE = "vwap"
NAMES = {"twap": "TWAP", CURVE: "the static volume curve", "almgren_chriss": "Almgren-Chriss"}
ORDERS_FILE = "parent_orders.csv"
_MIN_DAYS = 10
_SUMMED = ("impact", "cost", keys.REWARD)


def baseline_schedules(env: ExecutionEnv) -> dict[str, np.ndarray]:
    """Return, by baseline, the `[order, step]` fraction that is left as each bar starts."""
    expected, steps = env.by_order(env.sessions.expected_volume), np.arange(env.max_steps)
    (impact, lasting), power, bars = env.impact_coefficients, env.impact_exponent, env.lengths
    # Almgren and Chriss's impact is linear. This has the curvature of ours at an even pace.
    share = env.parents[["quantity"]].to_numpy() / expected.sum(1, keepdims=True)
    temporary = power * (power + 1) / 2 * impact * share**power * bars
    temporary = BP * (temporary - lasting * (1 - env.impact_decay) / 2).clip(min=1e-12)
    kappa = np.arccosh(1 + env.aversion("arrival") * env.volatility**2 / (2 * temporary)).clip(
        min=1e-9
    )
    rest = (bars - steps).clip(min=0)
    optimal = np.exp(-kappa * steps) * np.expm1(-2 * kappa * rest) / np.expm1(-2 * kappa * bars)
    return {"twap": rest / bars, CURVE: remaining(expected), "almgren_chriss": optimal}


def following(schedule: np.ndarray) -> AgentLike:
    """Return an agent that spreads what is left as the rest of a schedule does."""
    shares = torch.tensor(shares_of(schedule), dtype=torch.float32)[..., None]

    def agent(step: TensorDictBase) -> TensorDictBase:
        share = shares.to(step.device or "cpu")[step["parent"], step["step"]]
        return step.update({keys.ORDER: step["left"] * share, keys.ACTION: 0 * share})

    return agent


def work_orders(env: EnvBase, agent: AgentLike) -> tuple[pd.DataFrame, np.ndarray]:
    """Work each order of an execution env. Return their figures, and the `[order, step]` fills."""
    base, agent = unwrap(env), as_agent(agent)
    assert isinstance(base, ExecutionEnv)
    fills, sums = (
        [],
        torch.zeros(*env.batch_size, len(_SUMMED), dtype=torch.float64, device=env.device),
    )

    def note(step: TensorDictBase) -> None:
        fills.append(step["next", "traded"])
        sums.add_(torch.cat([step["next", name] for name in _SUMMED], -1))

    play(env, agent, start_episode(env, agent), base.max_steps, note)
    traded, parents, sessions = (
        torch.cat(fills, 1).double().numpy(force=True),
        base.parents,
        base.sessions,
    )
    traded /= traded.sum(1, keepdims=True)  # which rounding leaves a little off 1
    volume, (impact, cost, reward) = base.by_order(sessions.volume), sums.numpy(force=True).T
    market = (volume * base.prices).sum(1) / volume.sum(1) if base.benchmark == "vwap" else 1.0
    slippage = BP * parents["side"].to_numpy() * ((traded * base.prices).sum(1) / market - 1)
    price = np.abs(slippage) if base.benchmark == "vwap" else slippage
    risk = 0.0 if base.benchmark == "vwap" else base.aversion("arrival")[:, 0] * slippage**2
    table = {
        "day": pd.DatetimeIndex(sessions.starts[parents["session"], parents["last"]]).normalize(),
        "asset": np.array(base.bars.assets)[parents["asset"]],
        "side": np.where(parents["side"] > 0, "buy", "sell"),
        "before_costs_bp": slippage,
        "impact_bp": impact / market,
        "slippage_bp": slippage + cost / market,
        "price_loss_bp": price,
        "loss_bp": price + risk + cost / market,
        "reward": reward,
    }
    return pd.DataFrame(table), traded


@dataclass(frozen=True, repr=False)
class ExecutionResult:
    """What an agent and the baselines made of one period's parent orders.

    Attributes:
        orders: the content of `parent_orders.csv`, with a row for each `agent` and order.
        fills: by agent, the `[order, step]` fraction that it traded.
    """

    env: ExecutionEnv
    orders: pd.DataFrame
    fills: Mapping[str, np.ndarray]
    caveats: Caveats

    def __repr__(self) -> str:
        return f"ExecutionResult({len(self.env.parents):,} orders, {self.verdict.verdict})"

    @property
    def metrics(self) -> pd.DataFrame:
        """The content of `metrics.json`, with a row for each agent."""
        by_agent = self.orders.groupby("agent", sort=False)
        columns = {
            "slippage_bp": by_agent["slippage_bp"].mean(),
            "tracking_error_bp": by_agent["before_costs_bp"].agg(lambda x: np.sqrt(np.mean(x**2))),
            "impact_bp": by_agent["impact_bp"].mean(),
            "mean_return": by_agent["reward"].mean(),
            "orders": by_agent.size(),
        }
        return pd.DataFrame(columns).rename_axis(None)

    @property
    def verdict(self) -> Verdict:
        return self.caveats.on(execution_verdict(self.orders))

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        storage.write_json(
            folder / "metrics.json", {str(k): v for k, v in self.metrics.to_dict("index").items()}
        )
        storage.write_json(folder / "verdict.json", asdict(self.verdict))
        table = self.orders.assign(asset=self.orders["asset"].map(escape_formula))
        storage.write_text(folder / ORDERS_FILE, table.to_csv(index=False, float_format="%.6g"))


def execution_verdict(orders: pd.DataFrame) -> Verdict:
    """Test the agent's daily mean loss against that of the baseline with the lowest.

    Impact is a model. So an edge must also show in the prices alone, which are measured.
    """
    losses, prices = (
        orders.pivot_table(name, "day", "agent") for name in ("loss_bp", "price_loss_bp")
    )
    if (days := len(losses)) < _MIN_DAYS:
        said = f"No evidence of an edge: a test takes {_MIN_DAYS} days, and this one has {days}."
        return Verdict("no_evidence", said)
    best = str(losses.drop(columns=AGENT).mean().idxmin())
    saved, measured = (
        mean_estimate((each[best] - each[AGENT]).to_numpy()) for each in (losses, prices)
    )
    name = NAMES.get(best, best)
    found = f"over {days} days, the agent saved {_amount(saved)} against {name}, the best baseline"
    found += ", in a loss that counts the size of the slippage as well as the costs"
    verdict = Verdict("no_evidence", "", saved.p_value, saved.value, saved.interval)
    if saved.p_value > 1 - SIGNIFICANCE:
        return replace(verdict, verdict="worse", sentence=f"Worse than {name}: {found}.")
    if saved.p_value >= SIGNIFICANCE:
        luck = f"Luck alone does that well {saved.p_value:.0%} of the time."
        return replace(verdict, sentence=f"No evidence of an edge: {found}. {luck}")
    part = f"In prices alone it saved {_amount(measured)}."
    if measured.p_value >= SIGNIFICANCE:
        return verdict.doubted(f"{found}, but that rests on the model of costs and risk. {part}")
    return replace(verdict, verdict="edge", sentence=f"An edge: {found}. {part}")


def _amount(saved: Estimate) -> str:
    low, high = saved.interval
    return f"{saved.value:+z.2f} bp an order (90% interval {low:+z.2f} to {high:+z.2f})"
