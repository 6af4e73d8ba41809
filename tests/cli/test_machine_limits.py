"""Sizes that no machine has room for, and a machine where nothing can be written."""

import bz2
import gzip
import lzma
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from numba.core import caching

import trl_trading as tt
from tests.helpers import TINY, random_frame
from trl_trading.ledger.jit import entry_point
from trl_trading.utils import progress

ROWS = b"time,close\n" + b"2021-01-04,1\n" * 100_000  # 1.3 MB


@pytest.fixture
def memory(monkeypatch):
    def have(total):
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=total))

    return have


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("threads=1025", "limit of 1,024"),
        ("collector=sync collector.workers=1000000", "would need about 250 TB"),
        ("env=gym env.id=CartPole-v1 env.num_envs=1000000000", "would need about 25 TB"),
        ("-m seed=range(0,10000000000)", "limit of 100,000"),
        ("-m seed=range(0,400) frames=range(1,400)", "limit of 100,000"),
    ],
)
def test_an_absurd_size_is_refused(cli, typed, message):
    assert message in cli("train", *typed.split(), status=2)
    assert not list(Path().iterdir())


def test_threads_need_room_for_their_stacks(cli, memory):
    memory(2 * 10**9)
    assert "threads=500 would need about 4.0 GB" in cli("train", "threads=500", status=2)


def zipped(path, **members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(f"{name}.csv", content)


def ones():
    return pd.DataFrame(np.ones((80_000, 2)), columns=["time", "close"])  # 1.3 MB


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("p.csv", lambda path: path.write_bytes(ROWS)),
        ("p.csv.gz", lambda path: path.write_bytes(gzip.compress(ROWS[:13_011]) * 100)),
        ("p.csv.bz2", lambda path: path.write_bytes(bz2.compress(ROWS[:13_011]) * 100)),
        ("p.csv.xz", lambda path: path.write_bytes(lzma.compress(ROWS, preset=0))),
        ("p.zip", lambda path: zipped(path, a=ROWS[:650_011], b=ROWS[:650_011])),
        ("p.xlsx", lambda path: zipped(path, sheet=ROWS)),
        ("p.parquet", lambda path: ones().to_parquet(path)),
        ("p.feather", lambda path: ones().to_feather(path)),
    ],
)
def test_a_file_counts_by_what_it_unpacks_to(cli, memory, name, write):
    write(Path(name))
    memory(2_000_000)
    said = cli("data", f"data.path={name}", status=2)
    assert f"{name} holds more than 1.0 MB once unpacked" in said and "2.0 MB of memory" in said


def test_a_file_just_within_the_limit_is_read(tmp_path, memory):
    text = random_frame().to_csv().encode()
    (tmp_path / "p.csv.gz").write_bytes(gzip.compress(text))
    memory(2 * len(text))
    assert len(tt.load_bars(tmp_path / "p.csv.gz")) == 120


@pytest.mark.parametrize("allocate", [torch.empty, np.empty, bytearray])
@pytest.mark.parametrize("sweep", [(), ("-m",)])
def test_an_allocation_that_fails_gets_one_message(cli, monkeypatch, allocate, sweep):
    monkeypatch.setattr("trl_trading.runs.training.make_task", lambda *_: allocate(2**58))
    said = cli("train", *sweep, *TINY, status=2)
    assert "ran out of memory" in said and "Traceback" not in said


def test_another_error_is_not_taken_for_a_lack_of_memory(cli, monkeypatch):
    monkeypatch.setattr("trl_trading.runs.training.make_task", lambda *_: torch.empty(-1))
    with pytest.raises(RuntimeError, match="negative dimension"):
        cli("train", *TINY)


def test_a_file_is_not_blamed_for_a_lack_of_memory(cli, monkeypatch):
    def read_csv(*_, **__):
        raise pd.errors.ParserError("Error tokenizing data. C error: out of memory")

    monkeypatch.setattr(pd, "read_csv", read_csv)
    said = cli("data", status=2)
    assert "ran out of memory" in said and "Correct" not in said


def test_the_ledger_compiles_where_no_cache_can_be_written(monkeypatch):
    def refuse(locator):
        raise PermissionError

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", refuse)
    said = []
    with progress.showing(SimpleNamespace(say=said.append)):
        double = entry_point("a sum")(lambda x: x + x)
        assert (double(2), double(3)) == (4, 6)
    assert said == ["Compiling a sum. Set NUMBA_CACHE_DIR to keep the result."]
