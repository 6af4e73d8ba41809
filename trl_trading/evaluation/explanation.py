"""Why a policy trades, and what it earned that on."""

import json
from dataclasses import dataclass
from typing import Any

import pandas as pd
from torchrl.envs import EnvBase

from trl_trading.data import Period, clock
from trl_trading.envs.transformed import pipeline, trading_env
from trl_trading.evaluation.attribution import profit_by_group
from trl_trading.evaluation.importance import forecast_effects, policy_effects, rank_correlations
from trl_trading.evaluation.result import AGENT, Result, benchmark_returns
from trl_trading.policies.agent import Agent
from trl_trading.stats.metrics import exposures
from trl_trading.strategies import Forecast
from trl_trading.strategies.agents import StrategyAgent
from trl_trading.transforms import MarketFeature

_CURVES = 4


@dataclass(frozen=True, repr=False)
class Explanation:
    """What a policy depends on in one period, and where its profit came from.

    Attributes:
        importance: by input, from the largest down: the mean sum of the changes in the weights
            when that input is permuted.
        profit_importance: by input, the yearly return that is lost then.
        curves: for the most important inputs, the mean `weight` at each `value`.
        profits: by asset, the price gain while `long` and while `short`, and the `costs`.
        groups: the same, summed by each column of `data.info` that names groups.
        exposures: the betas to the benchmarks, from one regression.
        correlations: each feature's rank correlation with the return over so many later bars.
    """

    period: str
    start: str
    end: str
    importance: pd.Series
    profit_importance: pd.Series
    curves: dict[str, pd.DataFrame]
    profits: pd.DataFrame
    groups: dict[str, pd.DataFrame]
    exposures: pd.Series
    correlations: pd.DataFrame

    def __repr__(self) -> str:
        first = ", ".join(f"{k}={v:.3g}" for k, v in self.importance[:3].items())
        return f"Explanation({self.start} to {self.end}: {first or 'no inputs'})"

    def to_json(self) -> dict[str, Any]:
        """Return the content of `explain.json`."""

        def plain(table: pd.DataFrame | pd.Series, orient: Any = "index") -> Any:
            return json.loads(table.to_json(orient=orient, double_precision=15))

        return {
            "period": self.period,
            "start": self.start,
            "end": self.end,
            "importance": plain(self.importance),
            "profit_importance": plain(self.profit_importance),
            "curves": {name: curve.to_dict("list") for name, curve in self.curves.items()},
            "profit_by_asset": plain(self.profits),
            "profit_by_side": plain(self.profits.sum()),
            "profit_by_group": {name: plain(table) for name, table in self.groups.items()},
            "exposures": plain(self.exposures),
            "rank_correlations": plain(self.correlations),
        }


def explain_agent(
    agent: Agent, env: EnvBase, period: Period, result: Result, repeats: int
) -> Explanation:
    """Explain `agent`, whose back-test on `period` of `env` is `result`."""
    market = trading_env(env).market
    features = [each for each in pipeline(env) if isinstance(each, MarketFeature)]
    if not isinstance(agent, StrategyAgent):
        effects = policy_effects(agent, env, period, repeats)
    elif isinstance(forecast := agent.strategy, Forecast):
        effects = forecast_effects(forecast, market.known_bars, period, repeats)
        features = forecast.features
    else:  # a rule reads the bars themselves
        effects = {}
    ranked = dict(sorted(effects.items(), key=lambda item: -item[1].position))
    benchmarks, own = benchmark_returns(result.excess), result.excess[AGENT].to_numpy()
    start, end = map(clock.label, result.equity.index[[0, -1]])
    return Explanation(
        period.name,
        start,
        end,
        pd.Series({name: each.position for name, each in ranked.items()}, dtype=float),
        pd.Series({name: each.profit for name, each in ranked.items()}, dtype=float),
        {name: each.curve for name, each in list(ranked.items())[:_CURVES]},
        result.profits,
        profit_by_group(result.profits, market.bars.info),
        pd.Series(exposures(own, benchmarks.to_numpy()), benchmarks.columns),
        rank_correlations(features, market.bars, period),
    )
