import gc
import os
import sys

import hydra
import pytest
import torch
from hypothesis import settings

import trl_trading as tt
from tests import composing
from tests.helpers import TINY
from tests.live.fakes.venue import KEY, SECRET, Server
from trl_trading.cli.main import main
from trl_trading.live import connection

# The same examples every time. `--hypothesis-profile=random` draws them from a given seed.
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.register_profile("random", settings.get_profile("quick"), derandomize=False)
settings.load_profile("quick")
torch.set_num_threads(1)
hydra.compose = composing.compose


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = set()
    for item in items:
        for mark in "slow", "thorough":
            if item.get_closest_marker(f"{mark}_variants") and not item.get_closest_marker(mark):
                if item.function in seen:
                    item.add_marker(mark)
                seen.add(item.function)


def pytest_collection_finish():
    """Keep the garbage collector from walking the libraries' million objects again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def one_thread():
    """TorchRL's batched envs raise torch's thread count as they close, which slows small nets."""
    yield
    torch.set_num_threads(1)


@pytest.fixture
def cli(capsys, caplog, tmp_path, monkeypatch):
    """Run a command in this process and in `tmp_path`. Gives its output, or its error message."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.delenv("HYDRA_FULL_ERROR", raising=False)

    def run(*arguments, status=0):
        capsys.readouterr()
        caplog.clear()
        assert main([os.fspath(each) for each in arguments]) == status, capsys.readouterr().err
        out, err = capsys.readouterr()
        if status == 2 and "-m" not in arguments:
            assert err.count("\n") == 1, err
            return err
        return out + err + caplog.text

    return run


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "tiny"
    return tt.train(tt.compose(*TINY, f"out={out}"), quiet=True)


@pytest.fixture(scope="session")
def server():
    with Server() as serving:
        yield serving
        serving.shutdown()


@pytest.fixture
def broker_keys(server, monkeypatch):
    """Exports the fakes' keys, and lets pauses pass in the fake's own time."""
    for name in "APCA_API_KEY_ID", "BINANCE_API_KEY":
        monkeypatch.setenv(name, KEY)
    for name in "APCA_API_SECRET_KEY", "BINANCE_SECRET":
        monkeypatch.setenv(name, SECRET)
    monkeypatch.setattr("requests.sessions.get_environ_proxies", lambda *_, **__: {})
    monkeypatch.setattr("requests.sessions.resolve_proxies", lambda *_, **__: {})
    monkeypatch.setattr(connection, "pause", lambda seconds: server.venue.sleep(seconds))
    monkeypatch.setattr("ccxt.Exchange.throttle", lambda self, cost=None: None)
