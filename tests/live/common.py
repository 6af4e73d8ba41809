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
    "shares": f"env=shares env.decide_every=3 {FRAMES}",
    "brackets": "env=brackets policy=gru env.max_drawdown=0.5",
}


@cache
def trained(kind, home):
    TABLE.to_csv(home / "prices.csv", index=False)
    small = SMALL.replace("collector.frames_per_batch=64", "") if kind == "eiie" else SMALL
    periods = f"data.path={home}/prices.csv data.test_start={TIMES[FIRST].date()}"
    chosen = f"{small} {COSTS} {periods} {KINDS[kind]} out={home / kind}"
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
