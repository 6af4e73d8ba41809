"""Stopping a run at a chosen point."""

import os
import signal
import subprocess
import sys
import time
from unittest.mock import patch

import pytest

import trl_trading as tt
from tests.helpers import ROOT
from trl_trading.training import Trainer


def stopped_run(folder, *overrides, at=200, **options):
    """A run that got Ctrl-C in the round that took it to `at` frames or beyond."""
    rounds = Trainer.rounds

    def interrupted(trainer):
        for row in rounds(trainer):
            if trainer.frames >= at:
                signal.raise_signal(signal.SIGINT)
            yield row

    with patch.object(Trainer, "rounds", interrupted), pytest.raises(KeyboardInterrupt):
        tt.train(tt.compose(*overrides, f"out={folder}"), quiet=True, **options)
    info = tt.Run(folder).info
    assert not info["finished"] and info["frames"] >= at
    return folder


def started(folder, *arguments):
    command = [sys.executable, "-m", "trl_trading", *arguments]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True, **pipes)


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.0005)
