"""An edge must survive the interest, the bounce, stale prices and closing hours."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import trl_trading as tt
from tests.helpers import SHARED, account, bars_of, needs_shared, trade
from trl_trading import strategies
from trl_trading.data import Bars
from trl_trading.evaluation import evaluate

NOISE = np.random.default_rng(0).normal(0, 0.01, (6, 500))


def prices(returns):
    return 100 * np.cumprod(1 + np.insert(returns, 0, 0, axis=-1), -1)


def panel(close, **fields):
    """Bars that no loader has cleaned, from `[asset, time]` values."""
    times = pd.date_range("2021-01-04", periods=len(close[0]))
    fields = {name: np.transpose(values) for name, values in {"close": close, **fields}.items()}
    return Bars(times, "ABCDEF"[: len(close)], fields)


def holding(weights, bars, **terms):
    """The result of `[asset, time]` target weights."""
    table = pd.DataFrame(np.transpose(weights), bars.times, bars.assets, dtype=float)
    rule = strategies.EqualWeight()
    rule.allocation = lambda *_: strategies.base.Allocation(
        table.to_numpy(), table.notna().to_numpy()
    )
    return evaluate(rule, account(bars, short=True, borrow_rate=0, **terms), baselines={})


def rests_on(result, cause):
    verdict = result.verdict
    assert result.metrics["alpha"]["agent"] > 0 and verdict.warnings == ()
    assert verdict.verdict == "no_evidence" and verdict.withheld in verdict.sentence
    return cause in verdict.withheld


BILLS = prices(1.04 ** (1 / 365) - 1 + NOISE[1] / 500)
WITH_BILLS = bars_of({"A": prices(NOISE[0]), "BIL": BILLS})


def test_the_yield_of_a_money_market_fund_is_interest():
    result = trade(WITH_BILLS, [[0, 1]])
    assert result.excess["doubt: interest"].mean() * 365 == pytest.approx(np.log(1.04), rel=0.02)
    assert rests_on(result, "interest") and abs(result.verdict.edge) < 1e-3


def test_so_is_that_of_short_bonds_which_is_less_steady():
    # 2.5 standard errors above zero, at a yearly volatility of 1.9%.
    bonds = prices((NOISE[1] - NOISE[1].mean()) / 10 + 2.5 * 0.001 / 500**0.5)
    assert rests_on(trade(bars_of({"A": prices(NOISE[0]), "SHY": bonds}), [[0, 1]]), "interest")


def test_skill_beside_a_money_market_fund_keeps_its_edge():
    knows = NOISE[0] + 3 * NOISE[2] > 0
    verdict = trade(WITH_BILLS, np.transpose([knows, ~knows]) * 1.0, fill="close").verdict
    assert (verdict.verdict, verdict.warnings, verdict.withheld) == ("edge", (), None)


@pytest.mark.parametrize(("bounce", "paid"), [(0.01, 0.005), (0, 0)])
def test_each_fill_pays_half_of_a_bid_ask_bounce(bounce, paid):
    close = prices(NOISE[0] / 2) * (1 + bounce / 2 * np.sign([1, *NOISE[1]]))
    falls = np.diff(close, prepend=close[0]) < 0
    result = trade(bars_of(close, open=[close[0], *close[:-1]]), falls.astype(float))
    taken = result.excess.filter(like="bounce").sum().sum()
    assert taken / np.abs(np.diff(falls)).sum() == pytest.approx(paid, rel=0.2)
    assert rests_on(result, "bid-ask bounce") if bounce else result.verdict.withheld is None


def test_a_fill_at_a_stale_price_waits_for_the_next_new_one():
    # Half of 1,000 buys at the repeated 100. The next new price is 110, so 50 was not to be had.
    close = np.repeat([100.0, 110, *prices(NOISE[0][:9])], 4)
    result = holding([[0.5] + [np.nan] * 47], panel([close]))
    assert result.excess["doubt: stale prices"].tolist() == pytest.approx(
        [0, 0, 0, 0.05] + [0] * 43
    )


@pytest.mark.parametrize("share", [0.8, 0.4])
@pytest.mark.parametrize("opens", [False, True])
def test_buying_what_has_yet_to_catch_up_is_no_edge(share, opens):
    true = prices(NOISE[0] + NOISE[1:3] / 5)
    is_stale = np.append(False, np.random.default_rng(1).random(500) < share)
    shown = pd.Series(true[1]).mask(is_stale).ffill().to_numpy()
    lag = pd.Series(true[0]) / pd.Series(true[0]).mask(is_stale).ffill() - 1
    close = np.stack([true[0], shown])
    bars = panel(close, **{"open": np.insert(close[:, :-1], 0, 100, 1)} if opens else {})
    assert rests_on(holding([0 * lag, np.sign(lag) / 2], bars), "stale prices")


def test_stale_prices_hide_no_beta():
    # Both assets are one rising market, and the second is priced on every fifth bar.
    market = prices(NOISE[0] - NOISE[0].mean() + 0.003)
    close = [*[market] * 5, np.repeat(market[::5], 5)[:501]]
    weights = np.full((6, 501), np.nan)
    weights[:, 4] = [0, 0, 0, 0, 0, 1]
    assert rests_on(holding(weights, panel(close)), "stale prices")


@pytest.mark.parametrize("terms", [{}, {"fill": "close"}])
@pytest.mark.parametrize("lag", [1, 2])
def test_a_lead_is_an_edge_only_if_it_lasts_to_the_next_close(lag, terms):
    follower = NOISE[1] + 0.5 * np.roll(NOISE[0], 1) + 0.5 * np.roll(NOISE[0], 2) * (lag == 2)
    close = prices(np.stack([NOISE[0], follower]))
    bars = panel(close, open=np.insert(close[:, :-1], 0, 100, 1))
    moves = np.append(0, NOISE[0])
    result = holding(
        [0 * moves, np.sign(moves + (lag == 2) * np.roll(moves, 1)) / 2], bars, **terms
    )
    assert "doubt: closing hours" in result.excess
    assert rests_on(result, "different hours") if lag == 1 else result.verdict.verdict == "edge"


def test_an_edge_from_suspect_bars_is_none():
    is_glitch = np.arange(501) % 25 == 12
    result = trade(panel([prices(NOISE[0] / 2) * (1 - 0.4 * is_glitch)]), is_glitch[1:] * 1.0)
    assert rests_on(result, "suspect bars") and len(result.verdict.suspect_bars) == 40


def test_every_command_and_every_stored_result_has_the_doubts(cli):
    WITH_BILLS.to_frame().to_csv("p.csv", index=False)
    rule = ("data.path=p.csv", "strategy=min_variance", "env.fee=0")
    assert "rests on the interest" in " ".join(cli("train", *rule, "out=run").split())
    cli("walkforward", *rule, "test_bars=100", "out=walk")
    for folder in "run", "walk":
        assert "interest" in tt.load_result(folder).verdict.withheld

    # As it was stored before results had doubts.
    old = Path(shutil.copytree("run", "old"), "test")
    excess = pd.read_csv(old / "excess_returns.csv").drop(columns="doubt: interest")
    excess.to_csv(old / "excess_returns.csv", index=False)
    stored = {"verdict": "edge", "sentence": "An edge.", "edge": 0.04, "withheld": None}
    stored["warnings"] = ["Much of the edge is probably interest: BIL hardly moves."]
    (old / "verdict.json").write_text(json.dumps(stored))
    assert tt.load_result("old").verdict.verdict == "no_evidence"
    for folder in "run", "old":
        cli("compare", f"runs={folder}", f"out={folder}_found")
        found = json.loads(Path(f"{folder}_found/compare.json").read_text())
        assert found["verdict"] == "no_evidence" and "rests on the interest" in found["withheld"]


@needs_shared
@pytest.mark.slow
def test_olmar_on_old_stocks_lives_on_the_bounce():
    path = SHARED / "markets" / "olps_nyse_o.csv.gz"
    result = tt.backtest(strategies.olmar(), f"data.path={path}", "baselines=[]")
    assert result.verdict.verdict == "no_evidence" and "bounce" in result.verdict.withheld
