import numpy as np
import pandas as pd
import pytest

from tests.helpers import TINY, account, bars_of, frame, random_frame, scripted, trade
from trl_trading import load_bars
from trl_trading.envs.transformed import trading_env
from trl_trading.evaluation import evaluate
from trl_trading.evaluation.references import default_baselines


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("inverse_volatility", [4 / 7, 2 / 7, 1 / 7]),
        ("min_variance", [16 / 21, 4 / 21, 1 / 21]),
        ("momentum", [0, 1, 0]),
        ("cash", [0, 0, 0]),
    ],
)
def test_weights_on_paper(name, expected):
    # Uncorrelated returns with deviations of 1%, 2% and 4%, of which B's drift upwards.
    waves = {"A": [1, -1, 1, -1], "B": [2.1, 2.1, -1.9, -1.9], "C": [4, -4, -4, 4]}
    close = {asset: np.exp(np.cumsum([0, *wave * 10]) / 100) for asset, wave in waves.items()}
    env = trading_env(account(bars_of(close)))
    assert default_baselines(env.account)[name].allocation(env.bars, 40).latest[
        40
    ].tolist() == pytest.approx(expected)


def test_no_baseline_sees_ahead():
    table = random_frame(bars=150, holes=True)
    later = table["time"] > table["time"][100]
    altered = table.copy()
    factor = np.random.default_rng(1).uniform(0.9, 1.1, (later.sum(), 1))
    altered.loc[later, ["open", "high", "low", "close"]] *= factor
    one, other = (trade(load_bars(each), []).equity for each in (table, altered))
    pd.testing.assert_frame_equal(one[:101], other[:101])
    assert (one.iloc[100] != 1000).sum() == 5


def test_cash_earns_its_rate_and_an_index_pays_the_fee():
    env = account(bars_of([1.0] * 3), fee=0.01, cash_rate=0.05, fill="close")
    last = evaluate(scripted(env, []), env, index=bars_of([10, 15, 20])).equity.iloc[-1]
    assert last["index"] == pytest.approx(2000 / 1.01)
    assert last["cash"] == pytest.approx(1000 * 1.05 ** (2 / 365.25), rel=1e-6)


def test_an_index_file_joins_a_run_or_is_refused_before_training(cli):
    random_frame(bars=200).to_csv("prices.csv", index=False)
    frame(np.arange(100.0, 300)).to_csv("index.csv", index=False)
    frame(np.arange(100.0, 200)).to_csv("short.csv", index=False)
    train = ("train", *TINY[3:], "data.path=prices.csv", "env.fee=0", "env.fill=close", "out=run")
    assert "lacks many of the bars" in cli(*train, "data.index=short.csv", status=2)
    cli(*train, "data.index=index.csv")
    index = pd.read_csv("run/test/equity.csv")["index"]
    assert index.iloc[-1] / index[0] == pytest.approx(299 / 260)
