"""The report, in a browser that has no network."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

from tests.helpers import bars_of, trade
from trl_trading.reporting.report import Report

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not BROWSER, reason="there is no Chromium")]
NAMES = ["<script>alert(1)</script>", "=1+1", "<a href=x>&amp;</a>"]


@pytest.fixture
def visit():
    faults = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER).new_page(offline=True)
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda r: r.url.startswith(("file:", "data:")) or faults.append(r.url))

        def opened(path, width=1200):
            page.set_viewport_size({"width": width, "height": 800})
            page.goto(path.absolute().as_uri())
            charts = "[...document.querySelectorAll('.plotly-graph-div')]"
            page.wait_for_function(f"{charts}.every(chart => chart.querySelector('.trace'))")
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            return page

        yield opened
    assert not faults


def written(result, folder):
    report = Report(NAMES[0])
    report.result(result)
    report.stress(result)
    report.write(folder / "report.html", {"Config": f"assets: {NAMES}"})
    return folder / "report.html"


@pytest.mark.parametrize("width", [1200, 375])
def test_a_runs_report_has_the_verdict_first_and_draws_every_chart(visit, tiny_run, width):
    page = visit(tiny_run.path / "report.html", width)
    assert "beyond its exposure to buy-and-hold" in page.locator("h1 + .verdict").inner_text()
    assert page.locator(".plotly-graph-div").count() == 6
    assert {"validation", "test"} <= set(page.locator(".annotation-text").all_text_contents())


def test_asset_names_stay_text(visit, tmp_path):
    page = visit(written(trade(bars_of({n: [1, 2, 3] for n in NAMES}), [0.3]), tmp_path))
    assert set(NAMES) <= set(page.locator(".legendtext").all_text_contents())
    assert page.locator("h1").inner_text() == NAMES[0] and not page.locator("a").count()


def test_a_million_bars_make_a_small_report(visit, tmp_path):
    rng, times = np.random.default_rng(0), pd.date_range("2020", periods=10**6, freq="min")
    small = trade(bars_of({name: [1, 2, 3] for name in "ABCDEFGHIJKL"}), [0.05])

    def long(table, scale):
        walks = np.exp(rng.normal(0, 1e-4, (len(times), table.shape[1])).cumsum(0))
        return pd.DataFrame(scale * walks, times, table.columns)

    equity = long(small.equity, 1000)
    result = replace(
        small,
        equity=equity,
        excess=equity[["agent", "buy_and_hold"]].pct_change()[1:],
        weights=long(small.weights, 0.05),
        prices=long(small.prices, 10),
        trades=small.trades.sample(len(times), replace=True, random_state=0).assign(time=times),
    )
    assert written(result, tmp_path).stat().st_size < 10e6
    assert visit(tmp_path / "report.html").locator(".plotly-graph-div").count() == 5
