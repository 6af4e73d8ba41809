import pytest
import torch

from tests.cli.compiled import assert_compiling_changes_no_result
from tests.losses.parts import settings


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # raised and hidden within torch
@pytest.mark.parametrize("loss", ["ppo", "pathwise"])
def test_compiling_changes_no_result(tmp_path, loss):
    assert_compiling_changes_no_result(tmp_path, *settings(loss), "env.spread=0.001")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_an_off_policy_loss_collects_with_a_compiled_policy(cli):
    graphs = torch._dynamo.utils.counters["stats"]
    before = graphs["unique_graphs"]
    cli("train", *settings("sac"), "env.spread=0.001", "compile=true")
    assert graphs["unique_graphs"] > before


def test_compiling_is_refused_where_it_would_do_nothing(cli):
    assert "nothing to speed up" in cli("train", *settings("bc"), "compile=true", status=2)
    assert "no effect" in cli("inspect", "compile=true", status=2)
