"""An absurd size is refused before anything of it is allocated."""

import pytest

from trl_trading.utils import limits

SMALL = ("data=planted", "data.bars=400", "data.num_assets=2", "env.num_envs=8", "frames=64")
HUGE = 10**10


def added(name, **options):
    inner = "".join(f",{key}:{value}" for key, value in options.items())
    return f"+transforms.it={{_target_:trl_trading.transforms.{name}{inner}}}"


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ("env.num_envs=1000000000", "env.num_envs"),
        ("transforms.window.size=10000000", "'returns'"),
        ("policy.hidden=[1000000,1000000]", "policy.hidden"),
        ("policy=lstm policy.hidden=[1000000]", "policy.hidden"),
        ("policy.hidden=[500000]", "policy.hidden"),
        (f"loss=sac loss.buffer_size={HUGE}", "loss.buffer_size"),
        (f"loss=sac loss.batch_size={HUGE}", "loss.batch_size"),
        (f"loss.batch_size={HUGE}", "loss.batch_size"),
        (f"loss=pathwise loss.horizon={HUGE}", "loss.horizon"),
        (f"loss=bc loss.demonstrations=cash loss.demonstration_frames={HUGE}", "demonstration"),
        (f"collector.frames_per_batch={HUGE}", "collector.frames_per_batch"),
        (f"data.bars={HUGE}", "data.bars"),
        (f"data.num_assets={HUGE}", "data.num_assets"),
        (added("AccountHistory", size=HUGE), "'history'"),
        (added("TimeFrame", bar="4h", size=HUGE), "TimeFrame"),
        (added("VolatilityTarget", bars=HUGE), "Lower"),
    ],
)
def test_it_is_refused_with_its_size_and_the_limit(cli, monkeypatch, overrides, named):
    monkeypatch.setattr(limits, "memory", lambda: 2 * 10**9)
    said = cli("train", *SMALL, *overrides.split(), status=2)
    assert named in said and "would need about" in said and "2.0 GB" in said


def test_a_batch_above_the_budget_is_questioned(cli):
    assert "is more than frames=64" in cli("train", *SMALL, "collector.frames_per_batch=128")
