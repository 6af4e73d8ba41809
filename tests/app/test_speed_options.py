import pytest

from tests.app.compiled import assert_compiling_changes_no_result
from tests.losses.parts import settings


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_compiling_changes_no_result(tmp_path):
    assert_compiling_changes_no_result(tmp_path, *settings("ppo"), "env.spread=0.001")


def test_compiling_is_refused_where_it_would_do_nothing(cli):
    assert "nothing to speed up" in cli("train", *settings("sac"), "compile=true", status=2)
    assert "no effect" in cli("inspect", "compile=true", status=2)
