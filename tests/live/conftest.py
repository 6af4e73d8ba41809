from functools import partial

import pytest

from tests.live import desk as desks
from tests.live.common import trained
from tests.live.fakes.alpaca import FakeAlpaca


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    return partial(trained, home=tmp_path_factory.mktemp("live"))


@pytest.fixture
def run(runs):
    return f"run={runs('mlp')}"


@pytest.fixture(scope="session")
def policies(tmp_path_factory):
    return partial(desks.trained, home=tmp_path_factory.mktemp("brokers"))


@pytest.fixture
def desk(cli, server, policies, broker_keys):
    """Gives a `Desk` for a policy and a fake broker."""

    def make(policy="long", venue=None, **weights):
        """`day0=[...]` are the weights that the policy `given` wants on its first bar."""
        desks.WEIGHTS.clear()
        run = policies(policy)
        desks.WEIGHTS.update({desks.FIRST + int(k[3:]): v for k, v in weights.items()})
        return desks.Desk(cli, server, run, venue or FakeAlpaca(fee=0.001))

    return make
