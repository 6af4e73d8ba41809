"""The manual's commands and snippets run, page by page and in order, on small budgets."""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from docs import generate
from tests.helpers import ROOT, bars_of, random_frame, trade
from tests.live.fakes.alpaca import FakeAlpaca
from trl_trading.cli.main import main
from trl_trading.cli.usage import COMMANDS, read_help
from trl_trading.data import vendors
from trl_trading.data.synthetic import intraday
from trl_trading.stats.significance import alpha_test

PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
BLOCKS = {
    name: re.findall(r"(?ms)^```(sh|python)\n(.*?)^```", page.read_text("utf-8"))
    for name, page in PAGES.items()
}
BLOCKS["--help"] = [
    ("sh", f"trl-trading {line}")
    for name in sorted(COMMANDS, key=lambda name: (name != "train", name == "orders"))
    for line in read_help(name).examples
]
NOT_OURS = ("make ", "pip ", "source ", "pytest ", "python -m benchmarks.")
# What is added to a command that has this in it. The last value for a key counts.
SMALLER = {
    r"^(train|walkforward)(?!.*strategy[=.])": "frames=256 validate_every=256 env.num_envs=8",
    r"^train(?!.*(data[.=]|env=(gym|custom)|preset=(btgym|execution)))": "data.end=2003-12-31",
    r"^resume.*frames=": "frames=2048",
    r"^walkforward(?!.*test_bars)": "test_bars=200",
    r"data=planted": "data.bars=400",
    r"preset=btgym": "transforms.gradients.lengths=[2,4] transforms.gradients.window=4",
    r"preset=systematic": "members=1",
    r"out=runs/futures": "seed=0,1",
    r"broker=manual|^orders.*holdings=": "allow_stale=true",
    r"loss=bc": "loss.demonstration_frames=256",
}


class Vendor:
    """Weekly bars, whatever is asked for, of no more than three assets."""

    usual_bars = None
    bar = longest_step = pd.Timedelta(days=7)

    def __init__(self, *name_and_bar):
        self.fields = [*vendors.FIELDS, *["adj_close"] * (len(name_and_bar) == 1)]
        self.adjusts, self.asked = "adj_close" in self.fields, 0

    def pages(self, symbol, start, end):
        yield vendors.Page(self.fetch(symbol, start, end), done=1.0)

    def fetch(self, symbol, start, end):
        self.asked += 1
        rows = random_frame(seed=sum(symbol.encode()), bars=750, assets=1)
        rows = rows.assign(adj_close=rows["close"])[self.fields].astype(float)
        return rows.set_axis(pd.date_range("2009-01-05", periods=750, freq="7D"))[
            : 750 * (self.asked < 4)
        ]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """What the pages take a reader to have."""
    home = tmp_path_factory.mktemp("reader")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        patch.setattr(vendors, "Yahoo", Vendor)
        assert main(["download", "data.assets=[AAPL,MSFT]", "out=prices.csv"]) == 0
        assert main(smaller(["train", "data.path=prices.csv", "out=runs/first"])) == 0
        shutil.copy("prices.csv", "newer.csv")
        Path("mine.csv").write_text("time,AAPL,MSFT\n2023-01-02,0.5,0.3\n")
        Path("my_module.py").write_text(
            "from trl_trading.transforms import market_feature\n"
            "Mine = market_feature(lambda bars: bars['close'].pct_change())\n"
        )
        intraday(days=40, assets=2).to_csv("bars.csv", index=False)
        Path("parents.csv").write_text("asset,side,quantity,done\nRANDOM_0,buy,20000,0\n")
        Path("held.csv").write_text("asset,quantity\ncash,5000\nAAPL,10\n")
        random_frame(bars=300, freq="h").to_csv("hourly.csv", index=False)
        days = pd.date_range("2021-01-01", periods=20, name="date")
        pd.Series(20.0 + np.arange(20) % 7, days, name="close").to_csv("vix.csv")
        minutes = random_frame(bars=2400, assets=1, volatility=0.0001, freq="min")
        minutes.to_csv("eurusd.csv", index=False)
        minutes[["time", "close"]].rename(columns={"close": "price"}).to_csv("ticks.csv")
        closes = random_frame(bars=1400).pivot(index="time", columns="asset", values="close")
        closes.index = pd.date_range(end="2011-06-01", periods=1400, freq="10D", name="date")
        closes.to_csv("futures.csv")
        (closes.pct_change().rolling(9).mean()).to_csv("carry.csv")
        closes.to_csv("rolled.csv"), (closes + 1).to_csv("traded.csv")
        (1.1 + 0 * closes[["A"]]).set_axis(["EUR"], axis=1).to_csv("fx.csv")
        for name, cost in ("costs", 1), ("contracts", 1), ("triple_costs", 3):
            facts = {"cost_bp": cost, "multiplier": 10, "currency": ["USD", "USD", "EUR"]}
            pd.DataFrame(facts, closes.columns).to_csv(f"{name}.csv")
    return home


def smaller(words):
    line = " ".join(words)
    added = [w for rule, more in SMALLER.items() if re.search(rule, line) for w in more.split()]
    words = [re.sub(r"^(seed=0|hydra.sweeper.n_trials=2)[\d,]+$", r"\1", word) for word in words]
    keys = {word.partition("=")[0] for word in added}
    return [word for word in words if word.partition("=")[0] not in keys] + added


@pytest.mark.slow
@pytest.mark.parametrize("page", [name for name, blocks in BLOCKS.items() if blocks])
@pytest.mark.usefixtures("broker_keys")
def test_a_page_runs(cli, files, monkeypatch, server, page):
    monkeypatch.setattr(vendors, "Yahoo", Vendor)
    monkeypatch.setattr(vendors, "Exchange", Vendor)
    monkeypatch.syspath_prepend(Path.cwd())
    makes_its_own = any("out=runs/first" in text for _, text in BLOCKS[page])
    ignored = shutil.ignore_patterns(*["runs"] * makes_its_own)
    shutil.copytree(files, Path.cwd(), dirs_exist_ok=True, ignore=ignored)
    newest = pd.read_csv("prices.csv", parse_dates=["time"]).groupby("asset").last()
    server.venue = venue = FakeAlpaca(20_000)
    venue.prices, venue.now = newest["close"].to_dict(), newest["time"].max() + Vendor.bar
    for language, text in BLOCKS[page]:
        if language == "sh":
            for line in text.replace("\\\n", " ").splitlines():
                if not line.startswith(NOT_OURS):
                    program, *words = shlex.split(line, comments=True)
                    assert program == "trl-trading"
                    cli(*smaller(words), *[f"broker.url={server.url}"] * ("broker=alpaca" in words))
        elif named := re.match(r"# (\w+)\.py\n", text):  # a module that later lines name
            Path(f"{named[1]}.py").write_text(text)
            sys.modules.pop(named[1], None)
            sys.path_importer_cache.clear()
        else:
            Path("snippet.py").write_text(text)
            runpy.run_path("snippet.py")


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8").lower())
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


@pytest.mark.slow
def test_the_generated_files_are_current():
    for path, text in generate.files().items():
        assert path.read_text(encoding="utf-8") == text, "Run `python -m docs.generate`."


@pytest.mark.parametrize("page", BLOCKS)
def test_no_command_has_brackets_that_a_shell_would_expand(page):
    for language, text in BLOCKS[page]:
        unquoted = re.sub(r"'[^']*'|\"[^\"]*\"|#.*", "", text)
        assert language != "sh" or not re.search(r"[\[{*?]", unquoted), text


def example_rows(page):
    """The cells of the table under a page's heading "A worked example"."""
    text = PAGES[page].read_text("utf-8").partition("# A worked example")[2].partition("\n#")[0]
    rows = [line.split("|")[1:-1] for line in text.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in row] for row in rows[2:]]


def test_the_market_models_worked_example():
    rows = example_rows("market-model.md")
    prices = [float(row[1]) for row in rows]
    bars = bars_of(prices[::2], open=[prices[0], *prices[1::2]])
    result = trade(bars, [0.5, 0.0], cash=10_000, fee=0.001, spread=0.002)
    equity = [float(row[5].replace(",", "")) for row in rows[::2]]
    assert result.equity["agent"].tolist() == pytest.approx(equity)
    assert result.trades["quantity"].tolist() == pytest.approx([50, -50])


def test_the_verdicts_worked_example():
    # Two uncorrelated series with a mean of 0 and a volatility of 1 a year, over four years.
    draws = np.random.default_rng(0).normal(size=(1008, 2))
    noise = np.linalg.qr(draws - draws.mean(0))[0] * (1008 / 252) ** 0.5
    market = 0.10 / 252 + 0.16 * noise[:, 0]
    found = alpha_test(0.04 / 252 + 0.5 * market + 0.08 * noise[:, 1], market, 252)
    alpha, _, p_value, _, years = (
        float(re.match(r"[\d.]*", row[2])[0] or 0) for row in example_rows("results.md")
    )
    assert found.verdict == "no_evidence" and found.edge == pytest.approx(alpha / 100)
    # The example says that the real standard error is at least its own.
    assert p_value - 0.005 < found.p_value < 1.5 * p_value
    assert years - 0.5 < found.years_needed < 2 * years
