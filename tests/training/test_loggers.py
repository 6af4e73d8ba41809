import json

import pandas as pd
import pytest

from tests.helpers import python
from tests.losses.parts import settings

pytestmark = pytest.mark.slow
CHOSEN = (*settings("ppo"), "validate_every=64")
FRAMES = list(range(64, 513, 64))
STOP = "import sys, tests.cli.interrupt as i; i.stopped_run('run', *sys.argv[1:])"


def stopped_and_resumed(folder, *logger):
    """The run also loses its newest checkpoint, so it does some validations twice."""
    python("-W", "ignore", "-c", STOP, *CHOSEN, *logger, cwd=folder)
    max((folder / "run" / "checkpoint").iterdir()).unlink()
    python("-W", "ignore", "-m", "trl_trading", "resume", "run=run", cwd=folder)
    curve = pd.read_csv(folder / "run" / "curve.csv")
    assert curve["frames"].tolist() == FRAMES
    return pytest.approx(curve["valid_score"].tolist())


def test_tensorboard_gets_each_point_once(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    scores = stopped_and_resumed(tmp_path, "logger=tensorboard")
    events = EventAccumulator(str(tmp_path / "run" / "tensorboard"), purge_orphaned_data=False)
    points = events.Reload().Scalars("valid_score")
    assert [point.step for point in points] == FRAMES
    assert [point.value for point in points] == scores


def test_wandb_gets_each_point_once_under_one_id(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("HOME", str(tmp_path))
    from wandb.proto.wandb_internal_pb2 import Record

    scores = stopped_and_resumed(tmp_path, "logger=wandb", "logger.offline=true")
    files, rows = sorted(tmp_path.glob("run/wandb/offline-*/*.wandb")), []
    for record in (Record.FromString(data) for file in files for data in records(file)):
        if row := {"".join(i.nested_key) or i.key: i.value_json for i in record.history.item}:
            rows.append((json.loads(row["_step"]), json.loads(row["valid_score"])))
    assert len(files) == 2 and len({file.name for file in files}) == 1
    assert [step for step, _ in rows] == FRAMES and [score for _, score in rows] == scores


def records(file):
    """A header of 7 bytes, then records that each have a checksum, a length and a kind."""
    content, at = file.read_bytes(), 7
    assert len(content) < 32768  # one block, so that no record is split
    while at < len(content):
        length = int.from_bytes(content[at + 4 : at + 6], "little")
        yield content[at + 7 : (at := at + 7 + length)]
