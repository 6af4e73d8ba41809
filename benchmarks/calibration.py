"""How often the verdict is `edge` in simulated sweeps and back-tests, with and without one.

python -m benchmarks.calibration
"""

from collections import Counter

import numpy as np
import pandas as pd

from trl_trading.data import Bars
from trl_trading.envs import AccountConfig, TradingEnv
from trl_trading.evaluation.backtest import backtest_agent
from trl_trading.evaluation.comparison import compare_returns
from trl_trading.evaluation.references import References
from trl_trading.evaluation.result import BENCHMARK
from trl_trading.stats import simple_returns
from trl_trading.stats.metrics import market_benchmarks
from trl_trading.stats.verdict import Caveats
from trl_trading.strategies import strategy
from trl_trading.strategies.agents import StrategyAgent

BARS, CONFIGS, SEEDS, ASSETS = 1000, 10, 3, 10
VOLATILITY, OWN = 0.01, 0.004
TIMES = pd.bdate_range("2020-01-01", periods=BARS + 1)


def shocks(rng, columns):
    """GARCH(1, 1) of unit variance, with Student's t of 5 degrees."""
    draws = rng.standard_t(5, (2 * BARS, columns)) * (3 / 5) ** 0.5
    variance = np.ones(columns)
    for row in draws:
        row *= variance**0.5
        variance = 0.02 + 0.08 * row**2 + 0.9 * variance
    return draws


def one_asset(rng):
    """The returns that the runs ride, and those that they are measured against."""
    market = 0.0004 + VOLATILITY * shocks(rng, 1)[:, 0]
    return market, pd.DataFrame({"buy_and_hold": market})


def late_listings(rng):
    """Half of the assets list at random times within the period."""
    return listing(rng, np.append([0] * 5, rng.integers(1, BARS, 5)))


def narrow_benchmark(rng):
    """Buy-and-hold has one asset, and the other nine list on the third bar."""
    return listing(rng, np.append(0, [2] * 9))


def listing(rng, first_bars):
    """Rising assets with a common factor. The runs ride equal parts of those that are listed."""
    common, *own = shocks(rng, 1 + ASSETS).T
    returns = 0.0008 + VOLATILITY * (0.5 * common + np.array(own)).T
    listed = np.arange(BARS + 1)[:, None] >= first_bars
    ridden, benchmarks = [], []
    for period in returns[:BARS], returns[BARS:]:
        prices = pd.DataFrame(np.vstack([np.ones(ASSETS), 1 + period]).cumprod(0), TIMES)
        values = market_benchmarks(prices, listed)
        values.insert(0, "buy_and_hold", prices.loc[:, listed[0]].mean(axis="columns"))
        benchmarks.append(pd.DataFrame(simple_returns(values.to_numpy().T).T, columns=[*values]))
        ridden.append((period * listed[:-1]).sum(1) / listed[:-1].sum(1))
    return np.concatenate(ridden), pd.concat(benchmarks, ignore_index=True)


def several_benchmarks(rng):
    """The runs ride the market, a trend rule on it, and three correlated factors with premiums."""
    own = shocks(rng, 4)
    market, factors = 0.0004 + VOLATILITY * own[:, 0], own[:, 1:] + 0.5 * own.sum(1)[:, None]
    trend = market * np.sign(pd.Series(market).rolling(60).sum().shift().fillna(0))
    table = pd.DataFrame(0.0005 + 0.3 * VOLATILITY * factors).assign(buy_and_hold=market, t=trend)
    chosen = table.add_prefix(BENCHMARK)
    return table.to_numpy() @ rng.uniform(0, 1, 5), table[["buy_and_hold"]].join(chosen)


MARKETS = (one_asset, late_listings, narrow_benchmark, several_benchmarks)


def sweep(seed, errors, make_market):
    """The verdict on strategies that ride a rising market, with an edge of so many errors."""
    rng = np.random.default_rng(seed)
    market, benchmarks = make_market(rng)
    edge = errors * OWN / (BARS * SEEDS) ** 0.5
    runs = {
        str(run): pd.DataFrame(
            np.column_stack([rng.uniform(0, 1.5) * market + OWN * own + edge, benchmarks]),
            columns=["agent", *benchmarks],
        )
        for run, own in enumerate(shocks(rng, CONFIGS * SEEDS).T)
    }
    configs = {str(config): list(runs)[config::CONFIGS] for config in range(CONFIGS)}
    valid = {name: run[:BARS] for name, run in runs.items()}
    return compare_returns(configs, valid, lambda name: (runs[name][BARS:], Caveats()), 252).verdict


def forward_filled(returns, common):
    """Two assets are priced on every fifth bar. The rule buys them when the rest have risen."""
    close = (1 + returns).cumprod()
    is_fresh = pd.Series(np.arange(len(close)) % 5 == 0, close.index)
    close[["A", "B"]] = close[["A", "B"]].where(is_fresh, axis="index").ffill()
    rest = close.iloc[:, 2:].mean(axis="columns")
    lag = np.sign(rest - rest.where(is_fresh).ffill())
    return {"close": close}, pd.DataFrame({"A": lag, "B": lag})


def closing_hours(returns, common):
    """Two assets close before half of the day's common move, and each open is the last close.

    The rule buys them when the rest have risen.
    """
    late = common / 2
    returns[["A", "B"]] = returns[["A", "B"]].add(late.shift(fill_value=0) - late, axis="index")
    close, lead = (1 + returns).cumprod(), np.sign(returns.iloc[:, 2:].mean(axis="columns"))
    fields = {"close": close, "open": close.shift(fill_value=1)}
    return fields, pd.DataFrame({"A": lead, "B": lead})


def cash_like(returns, common):
    """One more asset earns 4% a year at a volatility of 0.3%. The rule holds it."""
    noise = np.random.default_rng(0).permutation(common.to_numpy()) / 30
    close = (1 + returns.assign(bills=0.04 / 252 + noise)).cumprod()
    return {"close": close}, pd.DataFrame({"bills": 6.0}, close.index)


FLAWS = (forward_filled, closing_hours, cash_like)


def backtest(seed, errors, add_flaw):
    """The verdict on a rule that exploits a flaw of the prices, and follows a slow signal.

    The signal is market-neutral. At the true prices, its alpha is so many standard errors.
    """
    rng, assets = np.random.default_rng(seed), [*"ABCDEF"]
    noise = shocks(rng, 1 + len(assets))[: BARS + 1] * VOLATILITY * 0.5**0.5
    common = pd.Series(noise[:, 0], TIMES)
    sides = np.tile([-1.0, 1.0], (BARS // 50 + 1, len(assets) // 2))
    signal = pd.DataFrame(rng.permuted(sides, axis=1), columns=assets)
    signal = signal.loc[np.arange(BARS + 1) // 50].set_axis(TIMES)
    returns = 0 * signal + 0.0004 + noise[:, 1:] + noise[:, :1]
    bets = signal + rng.uniform(0, 1)
    bets = bets.add(rng.uniform(0.2, 2) * add_flaw(returns.copy(), common)[1], fill_value=0)
    earned, market = (bets.shift(2) * returns).sum(axis="columns"), returns.mean(axis="columns")
    error = (earned - earned.cov(market) / market.var() * market).std() / BARS**0.5
    returns += errors * error / len(assets) * signal.shift(2).fillna(0)
    fields, weights = add_flaw(returns, common)[0], bets / 12
    bars = Bars(TIMES, fields["close"].columns, {k: v.to_numpy() for k, v in fields.items()})
    free = AccountConfig(fee=0, short=True, leverage=3, loan_rate=0, borrow_rate=0)
    env = TradingEnv(bars, account=free, num_envs=1)
    agent = StrategyAgent(strategy(lambda bars: weights)())
    return backtest_agent(agent, env, env.period, References({})).verdict


def verdicts(errors, market=one_asset, sweeps=300):
    judge = backtest if market in FLAWS else sweep
    return Counter(judge(seed, errors, market).verdict for seed in range(sweeps))


if __name__ == "__main__":
    for market in *MARKETS, *FLAWS:
        for errors in 0, 3:
            found = dict(verdicts(errors, market))
            print(f"{market.__name__}, an edge of {errors} standard errors: {found}", flush=True)
