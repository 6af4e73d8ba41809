"""A market with a late listing, and small policies that trade it at every kind of cost."""

import sqlite3
from contextlib import closing
from functools import cache

import pandas as pd
import torch
from safetensors.torch import load_file, save_file

import trl_trading as tt
from tests.helpers import random_frame

PRICES = ["open", "high", "low", "close"]
WHOLE = random_frame(bars=100)
TIMES = WHOLE["time"][:100].tolist()
FIRST = 88  # of the test period
TABLE = WHOLE[~((WHOLE["asset"] == "C") & (WHOLE["time"] < TIMES[92]))]
TABLE = TABLE[~((TABLE["asset"] == "A") & (TABLE["time"] == TIMES[95]))]
START = f"start={TIMES[FIRST].date()}"
SMALL = "env.num_envs=4 frames=128 collector.frames_per_batch=64 policy.hidden=[8] audit=false"
COSTS = "env.spread=0.002 env.min_fee=1 env.impact=0.01 env.cash_rate=0.03"
STOP = "+transforms.stop._target_=trl_trading.transforms.StopLoss +transforms.stop.distance=0.01"
FRAMES = "+transforms.frames={_target_:torchrl.envs.CatFrames,N:2,dim:-1,in_keys:[account]}"
KINDS = {
    "mlp": "",
    "lstm": f"policy=lstm policy.feedback=true env.short=true {STOP} +transforms.stop.cooldown=2",
    "eiie": "policy=eiie loss=pathwise",
    "systematic": "preset=systematic members=2 selection=last env.volatility_bars=5 loss.horizon=8 "
    "transforms.scaled_returns.horizons=[1,5] transforms.scaled_returns.volatility_bars=5",
    "lots": "preset=systematic members=1 selection=last env.volatility_bars=5 loss.horizon=8 "
    "transforms.scaled_returns.horizons=[1,5] env.lot_size=20 env.rounding=tracking",
    "shares": f"env=shares env.decide_every=3 {FRAMES}",
    "brackets": "env=brackets policy=gru env.max_drawdown=0.5",
    "futures": "env=risk env.volatility_bars=5 env.futures=true env.short=true env.leverage=5 "
    "env.roll_cost=0.02 env.target_volatility=0.3 data.info=HOME/info.csv env.fee=fee_bp",
    "neutral": "env.short=true env.decide_every=1w env.max_group.sector=0.05 env.max_beta=0.1 "
    "env.beta_bars=30 env.short_rate=rate data.series=HOME/rate.csv data.info=HOME/info.csv "
    "data.universe=HOME/spells.csv policy=gru",
}


@cache
def trained(kind, home):
    TABLE.to_csv(home / "prices.csv", index=False)
    (home / "info.csv").write_text("asset,sector,fee_bp\nA,x,5\nB,x,10\nC,y,20\n")
    spells = f"A,,{TIMES[93].date()}\nA,{TIMES[97].date()},\nB,,\nC,,\n"
    (home / "spells.csv").write_text(f"asset,start,end\n{spells}")
    pd.DataFrame({"time": TIMES, "rate": [0.01, 0.02] * 50}).to_csv(home / "rate.csv", index=False)
    is_pathwise = kind in ("eiie", "systematic", "lots")
    small = SMALL.replace("collector.frames_per_batch=64", "") if is_pathwise else SMALL
    periods = f"data.path={home}/prices.csv data.test_start={TIMES[FIRST].date()}"
    chosen = f"{small} {COSTS} {periods} {KINDS[kind].replace('HOME', str(home))} out={home / kind}"
    return scramble(tt.train(tt.compose(*chosen.split()), quiet=True).path)


def scramble(run, size=0.5):
    """Give a run large weights, so that its trades depend on all that it sees."""
    generator, file = torch.Generator().manual_seed(0), run / "policy" / "weights.safetensors"
    weights = sorted(load_file(file).items())
    save_file({k: size * torch.randn(v.shape, generator=generator) for k, v in weights}, file)
    return run


def upto(row, table=TABLE, name="so_far.csv"):
    """Write the bars up to `row`, as a vendor would have on that day."""
    table[table["time"] <= TIMES[row]].to_csv(name, index=False)
    return f"data.path={name}"


def records(account, *names):
    with closing(sqlite3.connect(account)) as db:
        return [
            pd.read_sql_query(f"SELECT * FROM {name} ORDER BY time, rowid", db) for name in names
        ]


def assert_same(folder, expected):
    equity = pd.read_csv(f"{folder}/equity.csv", index_col="time", parse_dates=True)
    trades = pd.read_csv(f"{folder}/trades.csv", parse_dates=["time"])
    pd.testing.assert_frame_equal(equity, expected.equity, rtol=1e-9)
    pd.testing.assert_frame_equal(trades, expected.trades, rtol=1e-7)
    assert len(trades) > 3
    found = tt.load_result(folder).metrics
    pd.testing.assert_frame_equal(found, expected.metrics, rtol=1e-6, atol=1e-7)
