"""What each kind of report says, on its page and in the terminal."""

import re
import shlex
import shutil
from dataclasses import replace
from html import unescape
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pytest

import trl_trading as tt
from tests.helpers import TINY, bars_of, random_frame, trade
from trl_trading.ledger import Reason
from trl_trading.reporting import charts, console, tables
from trl_trading.reporting.pages import backtest_report

PRICES = "data.path=prices.csv"


def markup(path):
    page = Path(path).read_text()
    return re.sub(r"<script.*?</script>", "", page[page.index("<main>") : page.index("</main>")])


def words(path):
    """The page's text, with single spaces."""
    inline = re.sub(r"</?(b|a|span|code)\b[^>]*>", "", markup(path))
    return " ".join(unescape(re.sub(r"<[^>]+>", " ", inline)).split())


def command(path):
    found = re.search(r"To reproduce it</h2>.*?<pre>(.*?)</pre>", markup(path), re.S)
    program, *arguments = shlex.split(unescape(found[1]))
    assert program == "trl-trading"
    return arguments


def said(result, tmp_path, kind="policy"):
    backtest_report("A result", replace(result, agent_kind=kind)).write(tmp_path / "report.html")
    return words(tmp_path / "report.html")


@pytest.fixture
def prices(cli):
    random_frame(bars=400).to_csv("prices.csv", index=False)


def test_the_page_has_every_line_of_the_terminal(tmp_path, capsys):
    close = 100 + np.random.default_rng(0).normal(0, 1, 300).cumsum()
    result = trade(bars_of(close), [0.5, 1.0] * 100, fee=0.001)
    console.show(backtest_report("A result", result))
    lines = [" ".join(each.split()) for each in capsys.readouterr().out.splitlines()]
    lines = [each for each in lines if each.strip("─")]
    page = re.sub("[:.]", "", said(result, tmp_path))
    assert len(lines) > 15 and lines[-1] == result.verdict.sentence
    assert [each for each in lines if re.sub("[:.]", "", each) not in page] == []


def test_the_headline_names_both_a_loss_and_a_positive_alpha(tmp_path):
    # Holding the first two bars of four returns -0.025% a bar, at a beta of 1/6 to a market that
    # returns -0.2%. Alpha is (0.2% / 6 - 0.025%) * 365, and the return is (1.001 * 0.998) ** 100.
    close = 100 * np.cumprod([1.0, *[1.001, 0.998, 0.995, 0.998] * 100])
    result = trade(bars_of(close), [1.0, 1.0, 0.0, 0.0] * 100, fill="close")
    top = said(result, tmp_path).partition("Back-test")[0]
    assert "Total return -9.5%" in top and "Alpha a year +3.0%" in top
    assert "the agent's alpha, its return beyond its exposure to buy-and-hold, was +3.0%" in top


def test_tables_explain_their_columns_and_give_costs_as_a_share_of_capital(tmp_path):
    # One purchase of 500 at a fee of 1% costs 5, which is 0.5% of 1,000.
    report = backtest_report("A result", trade(bars_of([10.0] * 400), [0.5], fee=0.01))
    table = report.sections[0].blocks[1]
    assert table.cells["Costs"]["agent"] == "0.5%" and set(table.meanings) == set(table.cells)
    report.write(tmp_path / "report.html")
    assert "Calmar the annual return over the max drawdown" in words(tmp_path / "report.html")


def test_a_win_rate_is_given_only_for_enough_round_trips(tmp_path):
    bars = bars_of([10.0, 11.0] * 40)
    rebalancing = said(trade(bars, [0.5] * 79), tmp_path)
    assert "1 round trip in 79 fills" in rebalancing and "Profit factor" not in rebalancing
    assert "agent 39 100% " in said(
        trade(bars, [1.0, 0.0] * 39, fill="close"), tmp_path
    )  # buys 10, sells 11


@pytest.mark.parametrize(
    ("weight", "options", "kind", "advice"),
    [
        (0.0, {"fee": 0.01}, "policy", "never traded. Check the costs in force"),
        (0.01, {}, "policy", "hardly invested, at a mean exposure of 1.0%. If the market fell"),
        (0.01, {"short": True}, "policy", "of 1.0%. Train the same settings on data=planted"),
        (0.01, {}, "strategy", "1.0%. Check that the strategy returns weights"),
        (0.5, {"lot_size": 1000}, "policy", "40 orders did not fill: rounded to whole lots. Raise"),
        (0.5, {}, "policy", None),
    ],
)
def test_an_idle_agent_gets_advice(tmp_path, weight, options, kind, advice):
    text = said(trade(bars_of([10.0] * 41), [weight] * 40, **options), tmp_path, kind)
    assert advice in text if advice else "What to try" not in text


def test_advice_names_no_setting_that_the_run_has(cli):
    idle = ("loss=pathwise", "env.short=true", "env.max_weight=0.001", "frames=512", "out=run")
    advice = cli("train", *TINY[:4], *idle).partition("What to try")[2]
    assert "Check the costs" in advice and not re.search("pathwise|env.short|planted", advice)


def test_every_reason_has_plain_words(tmp_path):
    assert not [each for each in Reason if "_" in tables.plain_reason(each.name.lower())]
    text = said(trade(bars_of([10.0] * 4), [2.0]), tmp_path)
    assert "cut to the weight limit (1)" in text and "weight_limit" not in text


def test_a_single_point_makes_no_learning_curve():
    curve = pd.DataFrame({"frames": [1, 2], "valid_reward": [np.nan, 0.1]})
    assert charts.learning([curve]) == []
    assert len(charts.learning([curve.assign(train_reward=0.2)])) == 1


def test_a_paper_accounts_page_has_its_cash_positions_orders_and_stale_data(cli, prices):
    cli("train", PRICES, "strategy=equal_weight", "env.fee=0", "out=run")
    terminal = cli("paper", "run=run", "account=new.db", "out=new")
    page = words("new/report.html")
    assert "worth 100,000.00, with 100,000.00 in cash" in page and "never traded" not in page
    assert "Warning: The data is stale" in page and terminal.count("The data is stale") == 1
    assert re.search(r"Orders, to fill at the next open: .* A \+[\d,.]+ .* 0 0.0% 33.3%", page)
    cli("paper", "run=run", "account=old.db", "start=2022-01-03", "out=old")
    weight = pd.read_csv("old/weights.csv")["A"].iloc[-1]
    orders = words("old/report.html").partition("Last price")[2].partition("Since its start")[0]
    assert f" {weight:.1%} " in orders


@pytest.mark.slow
def test_a_comparison_names_links_and_dates_its_runs_under_the_new_fee(cli, tiny_run):
    shutil.copytree(tiny_run.path, "runs/a policy")
    for name in "momentum", "cash":
        cli("train", *TINY[:3], f"strategy={name}", f"out=runs/{name}")
    Path("runs/killed").mkdir()
    info = (tiny_run.path / "run.json").read_text().replace('"finished": true', '"finished": false')
    Path("runs/killed/run.json").write_text(info)
    shutil.copy(tiny_run.path / "config.yaml", "runs/killed")
    found = tt.compare("runs")
    assert list(tt.compare("runs/a policy").runs["config"]) == ["loss=ppo"]
    assert set(found.runs["config"]) == {"loss=ppo", "strategy=momentum", "strategy=cash"}
    cli("compare", "runs=runs", "env.fee=0.01", "out=found")
    page, times = words("found/report.html"), tt.load_result(tiny_run).equity.index
    assert f"selected on validation is {found.best_run}" in page and "to trade" not in page
    assert f"{times[0]}".removesuffix(" 00:00:00") + f" to {times[-1]}" in page
    assert "These figures are for the one run of " in page and "no_evidence" not in page
    assert ">Open its report.</a>" in markup("found/report.html")
    assert "counted as trials: killed." in page
    assert "a fee of 1% " in page and " fee: 0.01 " in page and " fee: 0.001 " not in page
    links = set(re.findall(r'href="([^#"]+)"', markup("found/report.html")))
    assert "../runs/a%20policy/report.html" in links and len(links) == 4
    assert all(Path("found", unquote(each)).is_file() for each in links)
    assert "strategy=momentum" in charts.trials(found.runs)[0].layout["yaxis"]["ticktext"]


@pytest.mark.slow
def test_a_walk_forward_keeps_its_folds_in_a_later_back_test(cli, prices):
    start = "data.test_start=2022-01-01"
    cli("walkforward", PRICES, start, "strategy=equal_weight", "test_bars=20", "out=walk")
    terminal = cli("backtest", "run=walk", "env.fee=0.01", "out=again")
    equity = tt.load_result("again").equity["agent"]
    row = f"fold 1 2022-01-01 2022-01-21 equal_weight {equity.iloc[20] / equity.iloc[0] - 1:+.1%}"
    assert row in words("again/report.html") and row in " ".join(terminal.split())
    assert "fold 2 2022-01-21 2022-02-07" in words("walk/report.html")
    assert len(tt.load_result("walk").folds) == 3
    cli("walkforward", "--config", "walk", "out=copy")
    assert Path("copy/equity.csv").read_text() == Path("walk/equity.csv").read_text()
    assert "it is for `walkforward`" in cli("train", "--config", "walk", status=2)
    assert "no effect" in cli("walkforward", "--config", "walk", "loss.lr=1", status=2)


@pytest.mark.slow
def test_the_command_on_the_page_reproduces_the_result(cli, tiny_run):
    random_frame(bars=400).to_csv("my prices.csv", index=False)
    cli("backtest", "data.path=my prices.csv", "strategy=momentum", "env.fee=0.003", "out=typed")
    cli(*command("typed/report.html"), "out=again")
    assert Path("again/equity.csv").read_text() == Path("typed/equity.csv").read_text()
    cli(*command(tiny_run.path / "report.html"), "out=copy")  # which was trained in Python
    assert tt.Run(Path("copy")).info["final_weights"] == tiny_run.info["final_weights"]


def test_the_config_on_the_page_can_be_loaded_and_changed(cli, prices):
    cli("train", PRICES, "strategy=momentum", "env.fee=0.003", "out=first")
    text = re.search(r'data-file="config.yaml"><pre>(.*?)</pre>', markup("first/report.html"), re.S)
    Path("saved.yaml").write_text(unescape(text[1]))
    assert "a fee of 0.3%" in cli("train", "--config", "saved.yaml", "env.spread=0.01", "out=again")
    assert "a spread of 1%" in Path("again/test/costs.txt").read_text()
    assert "frames has no effect" in cli("train", "--config", "saved.yaml", "frames=9", status=2)
    assert "not a whole config" in cli("train", "--config", "prices.csv", status=2)
    assert "There is no config" in cli("train", "--config", "missing.yaml", status=2)
    assert "run=DIR" in cli("backtest", "--config", "saved.yaml", status=2)
