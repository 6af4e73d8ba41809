"""The report, in a browser that has no network."""

import json
import shutil
from dataclasses import replace
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.helpers import account, bars_of, trade
from trl_trading.evaluation import evaluate
from trl_trading.reporting.pages import account_report, backtest_report

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not BROWSER, reason="there is no Chromium")]
NAMES = ["</script><script>alert(1)</script>", "=1+1", "<a href=x>&amp;</a>"]
STOCKS = [f"S{number:02}" for number in range(30)]
RANGES = "nodes => nodes.map(node => node.layout.xaxis.range.map(end => end.slice(0, 10)))"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


@pytest.fixture
def visit(browser):
    faults, pages = [], []

    def opened(path, width=1200, **device):
        size = {"width": width, "height": 800}
        page = browser.new_page(offline=True, viewport=size, timezone_id="Asia/Tokyo", **device)
        pages.append(page)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        local = ("file:", "data:", "blob:")
        page.on("request", lambda r: r.url.startswith(local) or faults.append(r.url))
        page.goto(path.absolute().as_uri())
        charts = "[...document.querySelectorAll('.chart')]"
        page.wait_for_function(f"{charts}.every(chart => chart.querySelector('.trace, .hm'))")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        return page

    yield opened
    for page in pages:
        page.close()
    assert not faults


def written(result, folder):
    backtest_report(NAMES[0], result).write(folder / "report.html")
    return folder / "report.html"


@pytest.fixture(scope="module")
def stocks(tmp_path_factory):
    """2,000 bars of 30 stocks in four folds, with a crash from bar 1,000 to bar 1,020."""
    rng = np.random.default_rng(0)
    returns = rng.normal(0.001, 0.001, (2000, 30))
    returns[1001:1021] = -0.02
    close = pd.DataFrame(100 * (1 + returns).cumprod(0), columns=STOCKS)
    close["S29"] *= 1000
    close.loc[:1499, "S28"] = np.nan
    env = account(bars_of(close.to_dict("list")), fee=1e-5, cash=1e6, decide_every=4)

    def agent(step):
        return step.set("action", step["position"].new_tensor(rng.uniform(0, 1 / 30, (1, 30))))

    result = evaluate(agent, env)
    starts = [*result.equity.index[::500].astype(str), None]
    candidates = {f"valid_sharpe_a_long_name_{number}": 1.0 for number in range(8)}
    folds = pd.DataFrame({"test_start": starts, "chosen": "ppo", **candidates}, range(1, 6))
    result = replace(result, folds=folds)
    return result, written(result, tmp_path_factory.mktemp("stocks"))


def chart(page, name):
    return page.locator(f"[data-chart={name}]")


def ranges(page):
    """The dates in view, of which all six charts must agree."""
    found = page.locator(".timeline .chart").evaluate_all(RANGES)
    assert found == [found[0]] * 6
    return found[0]


def rows(page, table):
    return [row.split() for row in page.locator(f"table.{table} tbody tr").all_inner_texts()]


def number(text):
    return float(text.replace(",", ""))


def plot_box(page, name):
    chart(page, name).evaluate("node => node.scrollIntoView({block: 'center'})")
    return chart(page, name).locator(".nsewdrag").bounding_box()


def test_a_runs_report_starts_with_the_verdict_and_offers_its_config(visit, tiny_run):
    page = visit(tiny_run.path / "report.html")
    said = json.loads((tiny_run.path / "test" / "verdict.json").read_text())["sentence"]
    assert page.locator("h1 + .figures + .verdict").inner_text() == said
    assert page.locator(".chart").count() == 8
    first = page.locator(".chart").first.bounding_box()
    assert first["y"] + first["height"] < 800 and "Trading costs" in page.inner_text(".figures")
    assert page.inner_text("[data-for=drawdown]").split() == ["agent", "buy_and_hold"]
    assert page.inner_text("[data-for=price]").split()[1::2] == ["close", "buy", "sell"]
    page.get_by_text("Config, which").click()
    with page.expect_download() as download:
        page.get_by_text("Save config.yaml").click()
    assert "frames: 1024" in download.value.path().read_text()


def test_asset_names_stay_text(visit, tmp_path):
    page = visit(written(trade(bars_of({n: [1, 2, 3] for n in NAMES}), [0.3]), tmp_path))
    assert set(page.locator("[data-for=exposure] span").all_inner_texts()) == set(NAMES)
    assert set(page.locator("table.holdings tbody th").all_inner_texts()) == set(NAMES)
    box = plot_box(page, "exposure")
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 50)
    expect(chart(page, "exposure").locator(".hoverlayer")).to_contain_text(NAMES[2])
    assert page.locator("h1").inner_text() == NAMES[0] and not page.locator("[href=x]").count()


def test_zooming_into_a_drawdown_moves_every_chart_the_holdings_and_the_fills(visit, stocks):
    result, path = stocks
    page, times = visit(path), result.equity.index
    box = plot_box(page, "drawdown")
    page.mouse.move(box["x"] + 0.4 * box["width"], box["y"] + 40)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.6 * box["width"], box["y"] + 40, steps=3)
    page.mouse.up()
    expect(page.locator(".in-view")).not_to_contain_text(f"{times[0]:%F}")
    assert times.get_indexer(pd.to_datetime(ranges(page))) == pytest.approx([800, 1200], abs=5)

    page.get_by_role("button", name="Max drawdown").click()
    assert ranges(page) == [f"{times[1000]:%F}", f"{times[1020]:%F}"]
    assert page.inner_text(".held-on") == f"Holdings at the close of {times[1020]:%F}"
    units, value, weight = {name: cells[:3] for name, *cells in rows(page, "holdings")}["S07"]
    bought = result.trades.query("asset == 'S07' and time <= @times[1020]")["quantity"].sum()
    worth = bought * result.prices["S07"].iloc[1020]
    assert [number(units), number(value)] == pytest.approx([bought, worth], rel=1e-5)
    assert weight == f"{worth / result.equity['agent'].iloc[1020]:.2%}"
    fills = result.trades[result.trades["time"].between(times[1000], times[1020])]
    assert f"of the {len(fills)} in view" in page.locator(".fill-count").inner_text()
    page.get_by_role("button", name="Next").click()
    time, asset, quantity, *_ = rows(page, "fills")[0]
    assert (time, asset) == (f"{fills['time'].iloc[12]:%F}", fills["asset"].iloc[12])
    assert number(quantity) == pytest.approx(fills["quantity"].iloc[12], rel=1e-5)

    for asset in "S00", "S29":  # whose prices are a thousand times apart
        page.locator("[name=asset]").select_option(asset)
        low, high = chart(page, "price").evaluate("node => node._fullLayout.yaxis.range")
        prices = result.prices[asset].iloc[1000:1021]
        assert prices.min() / 2 < low < prices.min() and prices.max() < high < 2 * prices.max()
        assert chart(page, "price").locator(".point").count() == (fills["asset"] == asset).sum()
    page.locator("[name=asset]").select_option("S28")
    assert page.locator(".marked").inner_text() == "S28 has no price in view."


def test_each_of_30_weights_can_be_read_for_one_day_and_folds_are_on_every_chart(visit, stocks):
    result, path = stocks
    page = visit(path)
    names = chart(page, "weights").locator(".ytick text").all_text_contents()
    assert sorted(names) == STOCKS and not page.locator(".thinned").count()
    box = plot_box(page, "weights")
    for row in 3, 28:
        page.mouse.move(box["x"] + 333, box["y"] + (row + 0.5) / 30 * box["height"])
        label = chart(page, "weights").locator(".hovertext")
        expect(label).to_contain_text(names[row])
        day, weight = label.locator("tspan.line").all_text_contents()
        assert weight == f"{names[row]}: {result.weights[names[row]][day]:.2%}"
    starts = result.equity.index[::500]
    for each in page.locator(".timeline .chart").all():
        labels = each.locator(".annotation-text").all_text_contents()
        assert labels == [f"fold {n + 1}: ppo{start:%F}" for n, start in enumerate(starts)]
    page.locator("[name=span]").select_option(index=2)
    assert ranges(page) == [f"{starts[1]:%F}", f"{starts[2]:%F}"]


def test_the_keyboard_reaches_every_control(visit, stocks):
    page = visit(stocks[1])
    whole, reached = ranges(page), set()
    page.locator("nav a").last.focus()
    for _ in range(60):
        page.keyboard.press("Tab")
        reached.add(name := page.evaluate("document.activeElement.name"))
        if name == "in":
            page.keyboard.press("Enter")
            assert whole[0] < ranges(page)[0] < ranges(page)[1] < whole[1]
        if name == "asset":
            page.keyboard.press("ArrowDown")
            second = page.locator("[name=asset] option").nth(1).inner_text()
            assert chart(page, "price").evaluate("node => node.data[0].name") == second
        if name == "next":
            break
    assert reached >= set(
        page.locator("[name]").evaluate_all(
            "nodes => nodes.filter(node => node.closest('main')).map(node => node.name)"
        )
    )
    page.locator("[name=from]").fill("2024-01-01")
    assert ranges(page)[0] == "2024-01-01"


def test_dates_can_be_typed_key_by_key(visit, stocks):
    result, path = stocks
    page = visit(path, locale="en-US")

    def typed(name, keys):
        page.locator("h1").click()
        page.locator(f"[name={name}]").focus()
        page.keyboard.type(keys)
        page.locator("h1").click()
        shown = [page.input_value(f"[name={each}]") for each in ("from", "to")]
        assert f"In view: {shown[0]} to {shown[1]}." in page.inner_text(".in-view")
        return shown

    assert typed("from", "05052022") == ["2022-05-05", "2026-06-26"]
    assert typed("to", "08152022") == ["2022-05-05", "2022-08-15"]
    assert typed("from", "08152022") == ["2022-08-15", "2022-08-15"]
    assert typed("from", "01022023") == ["2023-01-02", "2026-06-26"]
    day = result.trades["time"].iloc[6000]
    typed("from", f"{day:%m%d%Y}"), typed("to", f"{day:%m%d%Y}")
    assert f"of the {(result.trades['time'] == day).sum()} in view" in page.inner_text(
        ".fill-count"
    )


def test_at_390_px_prices_and_december_show_and_wide_tables_say_so(visit, stocks):
    page = visit(stocks[1], 390, is_mobile=True)
    for cell in "table.fills tbody td:nth-child(4)", "[data-label=Dec]", "th:text-is('Sharpe')":
        box = page.locator(cell).first.bounding_box()
        assert box["x"] + box["width"] <= 390 - 15
    overflowing = "ns => ns.map(n => n.scrollWidth > n.clientWidth + 1)"
    expect(page.locator(".more").first).to_be_visible()
    signs = page.locator(".more").evaluate_all("ns => ns.map(n => !n.hidden)")
    assert signs == page.locator(".wide").evaluate_all(overflowing)


def test_a_week_later_an_accounts_page_gives_its_age_and_its_newest_fills(visit, stocks, tmp_path):
    stale = ["The data is stale: its newest bar, 2026-06-26, is 5 days old."]
    account_report("Paper", [], stale, stocks[0]).write(tmp_path / "report.html")
    page = visit(tmp_path / "report.html")
    page.clock.set_fixed_time(datetime.now() + timedelta(days=7))
    page.reload()
    assert page.inner_text("h1 + p").endswith(" UTC, 7 days ago.")
    assert "was 5 days old when this was written" in page.locator(".warning").first.inner_text()
    assert rows(page, "fills")[0][0] == f"{stocks[0].trades['time'].max():%F}"


def test_on_a_phone_a_swipe_scrolls_a_tap_reads_and_row_names_stay(visit, stocks):
    page = visit(stocks[1], 375, is_mobile=True, has_touch=True)
    whole, box = ranges(page), plot_box(page, "equity")
    page.touchscreen.tap(box["x"] + 100, box["y"] + 100)
    expect(chart(page, "equity").locator(".hoverlayer")).to_contain_text("buy_and_hold")
    before, touch = page.evaluate("scrollY"), page.context.new_cdp_session(page)
    for step, kind in enumerate(["touchStart", *["touchMove"] * 5, "touchEnd"]):
        point = {"x": box["x"] + 50 + 12 * step, "y": box["y"] + 250 - 40 * step}
        points = [] if kind == "touchEnd" else [point]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    page.wait_for_function(f"scrollY > {before + 100}")
    assert ranges(page) == whole
    table = page.locator(".wide").first
    assert table.evaluate("node => (node.scrollLeft = 1000, node.scrollLeft)") > 100
    name, last = (table.locator(f"tbody tr > :{end}-child").first for end in ("first", "last"))
    name, last = name.bounding_box(), last.bounding_box()
    assert 0 <= name["x"] < name["x"] + name["width"] < last["x"] < last["x"] + last["width"] < 376


def test_printing_cuts_no_chart_and_no_column(visit, stocks):
    page = visit(stocks[1], 1400)
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 680, "height": 1000})  # A4, less margins of 15 mm
    drawn = page.locator("main :is(td, th, .nsewdrag, .xtick)")
    assert max(drawn.evaluate_all("ns => ns.map(n => n.getBoundingClientRect().right)")) <= 680.5
    boxes = "ns => ns.map(n => [n.offsetHeight, getComputedStyle(n).breakInside])"
    for height, rule in page.locator("figure").evaluate_all(boxes):
        assert 50 < height < 1000 and rule == "avoid"
    clipped = "ns => ns.filter(n => n.scrollHeight > n.clientHeight + 1).length"
    assert not page.locator(".wide, .chart").evaluate_all(clipped)


def test_a_million_bars_make_a_small_report_that_says_what_it_left_out(visit, tmp_path):
    rng, times = np.random.default_rng(0), pd.date_range("2020", periods=10**6, freq="min")
    small = trade(bars_of({name: [1, 2, 3] for name in "ABCDEFGHIJKL"}), [0.05])

    def long(table, scale):
        walks = np.exp(rng.normal(0, 1e-4, (len(times), table.shape[1])).cumsum(0))
        return pd.DataFrame(scale * walks, times, table.columns)

    equity = long(small.equity, 1000)
    trades = small.trades.sample(len(times), replace=True, random_state=0)
    result = replace(
        small,
        equity=equity,
        excess=equity[["agent", "buy_and_hold"]].pct_change()[1:],
        weights=long(small.weights, 0.05),
        prices=long(small.prices, 10),
        trades=trades.assign(time=times, quantity=rng.normal(size=len(times))),
    )
    assert written(result, tmp_path).stat().st_size < 10e6
    page = visit(tmp_path / "report.html")
    note = page.locator(".thinned").inner_text()
    assert "of the 1,000,000 bars" in note and "60,000 largest of the 1,000,000 fills" in note
    fall = (1 - equity["agent"] / equity["agent"].cummax()).max()
    assert f"Max drawdown: {fall:.1%}." in page.locator(".in-view").inner_text()
