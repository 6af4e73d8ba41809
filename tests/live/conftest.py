from functools import partial

import pytest

from tests.live.common import trained


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    return partial(trained, home=tmp_path_factory.mktemp("live"))


@pytest.fixture
def run(runs):
    return f"run={runs('mlp')}"
