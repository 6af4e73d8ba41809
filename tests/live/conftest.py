from functools import partial

import pytest

from tests.live import desk as desks
from tests.live.common import trained
from tests.live.fakes.alpaca import FakeAlpaca
from tests.live.fakes.venue import KEY, SECRET, Server
from trl_trading.live import connection


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    return partial(trained, home=tmp_path_factory.mktemp("live"))


@pytest.fixture
def run(runs):
    return f"run={runs('mlp')}"


@pytest.fixture(scope="session")
def policies(tmp_path_factory):
    return partial(desks.trained, home=tmp_path_factory.mktemp("brokers"))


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


@pytest.fixture
def desk(cli, server, policies, broker_keys, monkeypatch):
    """Gives a `Desk` for a policy and a fake broker."""
    monkeypatch.setattr("trl_trading.artifacts.run.saved_config", desks.remembered_config)

    def make(policy="long", venue=None, **weights):
        """`day0=[...]` are the weights that the policy `given` wants on its first bar."""
        desks.WEIGHTS.clear()
        run = policies(policy)
        desks.WEIGHTS.update({desks.FIRST + int(k[3:]): v for k, v in weights.items()})
        return desks.Desk(cli, server, run, venue or FakeAlpaca(fee=0.001))

    return make
