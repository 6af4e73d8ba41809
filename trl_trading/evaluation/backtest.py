"""A back-test: one account's deterministic rollout, beside the baselines."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from torchrl.envs import EnvBase

from trl_trading import stats
from trl_trading.data import Bars, Period, clock
from trl_trading.data.readers.series import factor_returns
from trl_trading.envs import SequentialEpisodes, TradingEnv, derive
from trl_trading.envs.account import RATES, per_asset
from trl_trading.envs.blotter import TrackRecord
from trl_trading.envs.transformed import pipeline, trading_env
from trl_trading.evaluation.baselines import INDEX, Totals, run_baselines, run_index, run_placebos
from trl_trading.evaluation.costs import describe_costs, itemize, limit_notes, profit_by_asset
from trl_trading.evaluation.doubts import Doubts
from trl_trading.evaluation.leakage.findings import as_caveats, check_trusted, strategy_findings
from trl_trading.evaluation.lots import beside_fractions, traded_in_fractions
from trl_trading.evaluation.references import References
from trl_trading.evaluation.result import AGENT, BENCHMARK, MARKET, Result, excess_returns
from trl_trading.evaluation.runner import trade_episode
from trl_trading.evaluation.stress import stress_of
from trl_trading.policies.agent import Agent, AgentLike, TrainingRecord, as_agent
from trl_trading.stats.metrics import EPSILON, market_benchmarks
from trl_trading.stats.verdict import Caveats
from trl_trading.strategies import Strategy
from trl_trading.strategies.agents import fitted_agent
from trl_trading.strategies.base import as_strategy
from trl_trading.transforms import Normalize


def evaluate(
    agent: AgentLike | Strategy,
    env: EnvBase,
    period: Period | None = None,
    *,
    index: Bars | None = None,
    judged: bool = True,
    baselines: Mapping[str, Any] | None = None,
    benchmark: Mapping[str, Any] | None = None,
    trusted: Sequence[str] = (),
) -> Result:
    """Back-test `agent` on `period`, by default `env`'s own, with its account and transforms.

    `agent` is a policy, a `Strategy`, or any function that writes the action into a TensorDict and
    returns it. On bars that it was trained or chosen on, the verdict is "no_evidence" and says why.

    Args:
        index: the prices of one more baseline.
        judged: false for a period that the agent was chosen on, which can have no verdict.
        baselines: strategies by name, in place of the usual ones.
        benchmark: strategies by name, for the verdict's alpha in place of buy-and-hold.
        trusted: the columns that you vouch for, as with `data.trusted`.
    """
    base, caveats = trading_env(env), Caveats(trusted=tuple(trusted))
    base.require_as_made()
    check_trusted(trusted, base.bars)
    period = period or base.period
    if isinstance(agent, Strategy) or (isinstance(agent, type) and issubclass(agent, Strategy)):
        strategy, stop = as_strategy(agent), period.fit.stop
        agent = fitted_agent(strategy, base, range(stop))
        for part in dict.fromkeys([agent.strategy, *agent.strategy.parts()]) if judged else ():
            caveats |= as_caveats(strategy_findings(part, base, stop))
    beside, against = (
        {k: as_strategy(v) for k, v in (m or {}).items()} for m in (baselines, benchmark)
    )
    references = References(None if baselines is None else beside, against, index=index)
    result = backtest_agent(as_agent(agent), env, period, references, judged)
    return replace(result, caveats=result.caveats | caveats)


def backtest_agent(
    agent: Agent, env: EnvBase, period: Period, references: References, with_verdict: bool = True
) -> Result:
    """Trade one account through `period`, and return its result beside the baselines."""
    single = derive(env, period=period, episodes=SequentialEpisodes(), num_envs=1, record=True)
    trade_episode(single, agent)
    base = trading_env(single)
    result = result_of(base, agent.seen or TrainingRecord(), references, with_verdict)
    caveats = Caveats(agent.warnings(single)) | agent_caveats(agent, env, base)
    result = beside_fractions(result, base, lambda: traded_in_fractions(single, agent))
    return replace(result, caveats=caveats | result.caveats, agent_kind=agent.kind)


def result_of(
    env: TradingEnv, record: TrainingRecord, references: References, with_verdict: bool = True
) -> Result:
    """The result of the episode that `env` has just recorded, for a policy with this `record`."""
    assert env.blotter is not None
    return build_result(
        env, env.blotter.track(), env.blotter.positions(), record, references, with_verdict
    )


def build_result(
    env: TradingEnv,
    own: TrackRecord,
    positions: np.ndarray,
    record: TrainingRecord,
    references: References,
    with_verdict: bool = True,
) -> Result:
    """The result of an account in `env` that held these `[bar, asset]` units."""
    placebos = run_placebos(env, own, positions) if with_verdict and len(positions) > 1 else {}
    tracks, caveats = _all_tracks(env, own, references)
    times, assets = env.bars.times[own.rows], pd.Index(env.bars.assets)
    close = env.market.close[own.rows].numpy(force=True)
    interest = {name: env.market.interest(name, own.rows) for name in RATES}
    bars_per_year = env.bars.bars_per_year_in(own.rows)
    accounts = {name: Totals.of(track) for name, track in tracks.items()} | placebos
    common: dict[str, Any] = {
        "cash_returns": interest["cash_rate"],
        "market": tracks[MARKET].equity,
    }
    figures = {
        name: stats.summarize(bars_per_year=bars_per_year, **totals._asdict(), **common)
        for name, totals in accounts.items()
    }
    shown = list(tracks)
    for name, track in tracks.items():
        figures[name] |= itemize(track)
    for name in set(shown) - {INDEX}:
        held = positions[0] * (tracks[name].gross[0] > 0)
        figures[name] |= stats.round_trips(_closed(tracks[name], held, close, assets))
    metrics = pd.DataFrame.from_dict(figures, orient="index", dtype=float)
    equity = pd.DataFrame({name: tracks[name].equity for name in shown}, times)
    solvent = np.where(own.equity > 0, own.equity, np.inf)[:, None]
    weights = pd.DataFrame(positions * close / solvent, times, assets)
    orders, prices = own.real_orders(env.market), env.bars["close"].iloc[own.rows]
    prices = env.bars.quoted(prices / env.market.adjustment[own.rows], own.rows)
    filled = orders["quantity"] != 0
    trades = orders.loc[filled, ["time", "asset", "quantity", "price", "cost", "reason"]]
    unfilled = orders.loc[~filled, ["time", "asset", "ordered", "reason"]]
    caveats |= Caveats(limit_notes(env, weights))
    benchmarks = _benchmarks(env, own.rows)
    excess = excess_returns(equity, benchmarks, weights * (not env.account.futures), **interest)
    if not references.is_plain:
        excess = excess.join(
            _benchmark_returns(references, equity, interest["cash_rate"], env, own.rows)
        )
    if pd.notna(plain := metrics["alpha"][AGENT]):  # the placebos have the same cheap loans
        alpha = stats.regress(excess[AGENT].to_numpy(), excess[MARKET].to_numpy())[0]
        edge = alpha * bars_per_year
        metrics.loc[metrics.index.isin([AGENT, *placebos]), "alpha"] += edge - plain
    if with_verdict:
        doubts = Doubts(env, own, weights.to_numpy(), excess)
        excess, suspects = excess.join(doubts.table()), map(env.bars.label, doubts.suspect_rows)
        caveats |= Caveats(env.bars.warnings, suspect_bars=tuple(suspects))
    untried = {"env.fee": env.account.fee, "env.short": not env.account.short}
    untried["data"] = env.bars.seed is None
    result = Result(
        equity=equity,
        trades=trades.reset_index(drop=True),
        unfilled=unfilled.reset_index(drop=True),
        weights=weights,
        metrics=metrics.loc[shown],
        bars_per_year=bars_per_year,
        benchmarks=benchmarks,
        excess=excess,
        caveats=record_caveats(record, env.bars, own.rows.start) | caveats,
        prices=prices,
        with_verdict=with_verdict,
        cost_summary=describe_costs(env),
        profits=profit_by_asset(env, own, positions),
        units=pd.DataFrame(positions * env.market.adjustment[own.rows], times, assets),
        untried=tuple(key for key, is_untried in untried.items() if is_untried),
    )
    return replace(result, stress=stress_of(env, own, result, metrics)) if placebos else result


def _all_tracks(
    env: TradingEnv, own: TrackRecord, references: References
) -> tuple[dict[str, TrackRecord], Caveats]:
    """Return the agent's track record and each baseline's, with any caveats about the baselines."""
    accounts, caveats = references.accounts(env), Caveats()
    rules = {name: each for name, each in accounts.items() if isinstance(each, Strategy)}
    tracks, ran = {AGENT: own}, run_baselines(env, own.rows, rules, references.benchmarks)
    for name, each in accounts.items():
        tracks[name], found = (
            (ran[name], Caveats()) if isinstance(each, Strategy) else each(env, own.rows)
        )
        caveats |= found
    if references.index is not None:
        tracks[INDEX] = run_index(env, own, references.index)
    return tracks, caveats


def _benchmark_returns(
    references: References, equity: pd.DataFrame, cash: np.ndarray, env: TradingEnv, rows: slice
) -> pd.DataFrame:
    """Return the excess returns of the benchmarks, in columns that start with `BENCHMARK`."""
    returns = {
        name: stats.simple_returns(equity[name].to_numpy()) - cash for name in references.benchmarks
    }
    for path, table in references.factors.items():
        for name, values in factor_returns(table, env.bars, rows, path).items():
            returns[f"{name} of {path}" if name in returns else str(name)] = values.to_numpy()
    return pd.DataFrame(returns, equity.index[1:]).add_prefix(BENCHMARK)


def _benchmarks(env: TradingEnv, rows: slice) -> pd.DataFrame:
    """The whole market from close to close. It pays funding and haircuts, but no trading costs."""
    market, times = env.market, env.bars.times[rows]
    values, listed = market.close[rows].numpy(force=True), market.listed[rows]
    gone = np.zeros_like(listed)
    if market.delisted is not None:
        gone = market.delisted[rows].numpy(force=True)
    kept = 1 - env.account.delist_haircut * (gone[1:] & ~gone[:-1])
    if market.funding is not None:
        paid = market.funding[rows][:-1].numpy(force=True) * clock.years_between(times)[:, None]
        kept = kept * np.exp(-paid * ~gone[:-1])
    if env.account.futures:  # their prices leave out the interest on the collateral
        rolls = per_asset("roll_cost", env.account.roll_cost, env.bars)
        rolled = clock.years_between(times)[:, None] * rolls * ~gone[:-1]
        kept = kept * (1 + market.interest("cash_rate", rows)[:, None] - rolled)
    values = values * np.vstack([np.ones_like(values[:1]), kept.clip(min=EPSILON).cumprod(0)])
    members = env.bars.members[rows]
    leaves = np.append(False, (members[:-1] & ~members[1:]).any(1))
    return market_benchmarks(pd.DataFrame(values, times), market.investable[rows], leaves)


def _closed(
    track: TrackRecord, held: np.ndarray, close: np.ndarray, assets: pd.Index
) -> dict[str, np.ndarray]:
    """The fills, with what was `held` at first bought then, and the rest sold at the end, free."""
    orders, zeros = track.orders, np.zeros(len(held))
    codes, names = pd.factorize(orders["asset"])
    asset = assets.get_indexer(names)[codes]
    left = held + np.bincount(asset, orders["quantity"], len(held))
    left = np.where(abs(left * close[-1]) > 1e-9 * track.equity.max(), left, 0.0)
    parts: dict[str, Any] = {
        "asset": (np.arange(len(held)), asset, np.arange(len(held))),
        "step": (zeros, orders["step"], zeros + len(close) - 1),
        "quantity": (held, orders["quantity"], -left),
        "value": (abs(held * close[0]), orders["value"], abs(left * close[-1])),
        "cost": (zeros, orders["cost"], zeros),
    }
    return {name: np.concatenate(values) for name, values in parts.items()}


def record_caveats(record: TrainingRecord, bars: Bars, first: int) -> Caveats:
    """Return the caveats that a policy's training record puts on a result from row `first` on."""
    end, withheld = record.end_on(bars), None
    if end is not None and bars.times[first] < pd.Timestamp(end):
        withheld = (
            f"the policy was trained and selected on bars before {end}, so this is not out of "
            "sample. Test it from that time on."
        )
    return Caveats(record.warnings, end, withheld)


def agent_caveats(agent: Agent, given: EnvBase, traded: TradingEnv) -> Caveats:
    """Return the in-sample caveats of an agent that acted in `traded`, derived from `given`."""
    base, period, first = trading_env(given), traded.period, int(traded.plan.starts[0])
    if (record := agent.seen) is not None and record.end is not None:
        return record_caveats(record, traded.bars, first)
    if agent.kind != "policy":  # it reads no observation, and its record is all that it has seen
        return Caveats()
    has_weights = any(True for part in agent.parts() for _ in part.parameters(recurse=False))
    in_sample = period.name in ("train", "valid")
    is_split = in_sample and period.fit.stop < len(traded.bars)
    trained_here = base.has_traded and base.period.name == "train" and first < base.period.stop - 1
    if trained_here or (is_split and has_weights):
        reason = "these are the agent's training or validation bars, so this is not out of sample."
        return Caveats(withheld=f"{reason} Use the test period.")
    if is_split or (in_sample and has_weights):
        doubt = "so it may not be out of sample. Use the test period from `split`."
        return Caveats((f"This is not a test period, {doubt}",))
    if first < period.fit.stop - 1 and any(isinstance(t, Normalize) for t in pipeline(given)):
        doubt = "so the agent's observations hold look-ahead. Use a period from `split`."
        return Caveats((f"Normalize was fitted on the bars that are tested, {doubt}",))
    return Caveats()
