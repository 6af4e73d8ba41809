import pytest

from tests.app.compiled import assert_compiling_changes_no_result
from tests.helpers import python
from tests.losses.parts import settings


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_compiling_changes_no_result(tmp_path):
    assert_compiling_changes_no_result(tmp_path, *settings("ppo"), "env.spread=0.001")


def test_compiling_is_refused_where_it_would_do_nothing(cli):
    assert "nothing to speed up" in cli("train", *settings("sac"), "compile=true", status=2)
    assert "no effect" in cli("inspect", "compile=true", status=2)


def test_a_config_error_needs_no_torch():
    errors = {
        "env.fee=-1": "env.fee=-1 is not valid",
        "+env.fees=1": "Did you mean 'fee'?",
        "loss.lr=fast": "loss.lr='fast' is not valid",
        "transforms.window.size=0": "transforms.window.size=0 is not valid",
        "policy.hidden=[]": "policy.hidden=[] is not valid",
        "+data.pth=x": "Did you mean 'path'?",
        "sed=1": "Did you mean 'seed'?",
    }
    script = f"""
import sys
from trl_trading.app.cli import main
assert all(main(["train", each]) == 2 for each in {list(errors)})
assert not {{"torch", "pandas"}} & sys.modules.keys()
"""
    said = python("-c", script).stderr.splitlines()
    assert all(part in line for part, line in zip(errors.values(), said, strict=True)), said
