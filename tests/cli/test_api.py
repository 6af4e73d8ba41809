"""The Python function of each command gives what the command writes."""

import json
from pathlib import Path

import hydra
import matplotlib
import pandas as pd
import pytest
from matplotlib import pyplot
from pandas.testing import assert_frame_equal

import trl_trading as tt
from tests.helpers import TINY, bars_of, trade

matplotlib.use("agg")


@pytest.mark.slow
def test_a_loaded_result_is_the_one_that_was_saved(tmp_path):
    result = trade(
        bars_of({"=A": [10.0, 11, 12, 11, 13], "NA": [5.0, 5, 6, 7, 6]}),
        [[0.5, 0.2], [0.1, -1]],
        fee=0.01,
    )
    result.save(tmp_path)
    loaded = tt.load_result(tmp_path)
    for name in "equity", "trades", "weights", "metrics":
        assert_frame_equal(
            getattr(loaded, name), getattr(result, name), check_freq=False, check_like=True
        )
    assert (loaded.verdict, loaded.stress) == (result.verdict, result.stress)


def test_runs_and_results_show_briefly_in_a_notebook(tiny_run, tmp_path):
    result = tt.load_result(tiny_run)
    shown = result, result.verdict, tt.inspect(tiny_run), tt.paper(tiny_run, tmp_path / "a.db")
    assert max(len(repr(each)) for each in shown) < 120
    assert f"{result.metrics['total_return']['agent']:+.1%}" in repr(result)
    assert "buy_and_hold" in result._repr_html_() and "1,024" in tiny_run._repr_html_()
    assert tiny_run.curve.index.tolist() == [512, 1024]
    figure = result.plot()
    assert figure.axes[0].lines[0].get_ydata().tolist() == result.equity["agent"].tolist()
    pyplot.close(figure)


def test_orders_equal_the_commands_and_write_nothing_unasked(cli, tiny_run):
    orders = tt.orders(tiny_run, "env.cash=500")
    assert not list(Path().iterdir()) and "new account" in orders.attrs["notes"][0]
    cli("orders", f"run={tiny_run.path}", "env.cash=500", "out=orders")
    assert_frame_equal(orders, pd.read_csv("orders/orders.csv"))
    with pytest.raises(tt.UserError, match="has no effect"):
        tt.orders(tiny_run, "loss.lr=1")


def test_compare_equals_the_command(cli, tiny_run):
    found = tt.compare([tiny_run], "env.fee=0.01")
    assert not list(Path().iterdir())
    cli("compare", f"runs={tiny_run.path}", "env.fee=0.01", "out=compared")
    assert found.verdict.edge == json.loads(Path("compared/compare.json").read_text())["edge"]


@pytest.mark.slow
def test_walkforward_takes_its_keys_from_the_config_or_as_arguments(tmp_path):
    config = tt.compose(*TINY, "frames=256", "audit=false", "test_bars=80", f"out={tmp_path}")
    result = tt.walkforward(config, candidates=["a2c"], quiet=True)
    assert pd.read_csv(result.folder / "folds.csv")["chosen"].tolist() == ["a2c"] * 2
    again = tt.walkforward(config, candidates=["a2c"], quiet=True)
    assert_frame_equal(again.equity, result.equity, check_freq=False)


@pytest.mark.slow
def test_audit_inspect_and_check_data_return_what_they_find(tiny_run):
    leaky = tt.transforms.market_feature(lambda bars: bars["close"].shift(-1))
    found = tt.audit(tt.compose(*TINY), transforms=[leaky(name="tomorrow")])
    assert [each.kind for each in found] == ["leak"]
    assert len(tt.inspect(tiny_run).decisions) == len(tt.load_result(tiny_run).equity) - 1
    assert tt.check_data(bars_of([10.0, 10.1, 10.2])) == []
    assert "B" in " ".join(tt.check_data(bars_of({"A": [1.0, 1.1, 1.2], "B": [None, 2.0, 2.1]})))


def test_a_hydra_application_adds_its_own_keys_to_our_groups(tmp_path):
    (tmp_path / "config.yaml").write_text(
        "defaults: [trl_trading, _self_]\nhydra: {searchpath: ['pkg://trl_trading.conf']}\n"
        "width: 5\npolicy: {hidden: ['${width}']}\n"
    )
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        config = hydra.compose("config", ["data=noise", "loss=sac", "width=7"])
    env = tt.make_env(config)
    assert tt.make_learner(config, env).policy.actor.encoder.width == 7
    assert hydra.utils.instantiate(config.loss).learner(env).algorithm.name == "sac"
