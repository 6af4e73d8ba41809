"""The `paper` command."""

from pathlib import Path
from typing import NamedTuple

import pandas as pd

from trl_trading.commands._command import announce, command
from trl_trading.evaluation.result import Result
from trl_trading.experiment.experiment import PathLike
from trl_trading.experiment.key_sets import JUDGING, SAVED
from trl_trading.experiment.run_folder import named_folder
from trl_trading.live import store
from trl_trading.live.account import LiveAccount
from trl_trading.live.checks import Allowed
from trl_trading.live.executors.simulator import Simulator
from trl_trading.live.metadata import open_experiment
from trl_trading.live.outputs import conclude, result_references
from trl_trading.utils import progress
from trl_trading.utils.options import counted


class PaperAccount(NamedTuple):
    """A paper account after its newest bar.

    Attributes:
        orders: what it will trade next, as in `orders.csv`.
        result: since its start; None unless the data covers all of its life.
    """

    orders: pd.DataFrame
    result: Result | None

    def __repr__(self) -> str:
        return f"PaperAccount({len(self.orders)} orders, {self.result!r})"


@command(SAVED | JUDGING, not_repeated=("take_over",))
def paper(
    run: PathLike,
    account: PathLike,
    *overrides: str,
    start: str | None = None,
    take_over: bool = False,
    allow_stale: bool = False,
    allow_partial: bool = False,
    allow_suspect: bool = False,
) -> PaperAccount:
    """Advance a paper account over the bars that it has not seen.

    Args:
        run: the folder of a run, a walk-forward or a policy.
        account: the account's file, such as paper.db.
        start: the time at which a new account starts; by default the newest bar.
        take_over: let a policy or settings that are new to the account take over.
        allow_stale: replay old bars without a warning.
        allow_partial: decide although the newest bar is incomplete, or a signal is late.
        allow_suspect: decide although a new bar is suspect.

    Examples:
        paper run=runs/first account=paper.db data.path=prices.csv out=runs/paper
    """
    path = Path(account).expanduser()
    experiment = open_experiment(run, overrides, path, take_over)
    config, references = experiment.config, result_references(experiment, path)
    allowed, executor = Allowed(allow_stale, allow_partial, allow_suspect), Simulator(stores=True)
    with store.locked(path), experiment.isolated():
        live = LiveAccount(experiment, executor, path, allowed, take_over, start)
        live.advance(covering=config.out is not None)
        count = live.update.new_bars - (live.head is None)
        did = f"took {counted(count, 'new bar')}" if count else "has no new bar"
        executor.notes.insert(0, f"{path} {'' if live.head else 'is a new account, and '}{did}.")
        outcome = conclude(live, references)
    progress.show(outcome.report)
    if config.out is not None:
        announce(None, named_folder(config))
    return PaperAccount(outcome.orders, outcome.result)
