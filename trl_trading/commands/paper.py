"""The `paper` command."""

from pathlib import Path

from trl_trading.commands._command import announce, command
from trl_trading.experiment.experiment import PathLike
from trl_trading.experiment.key_sets import JUDGING, SAVED
from trl_trading.experiment.run_folder import named_folder
from trl_trading.live.account import open_experiment
from trl_trading.live.paper_account import PaperAccount, advance_paper_account
from trl_trading.utils import progress


@command(SAVED | JUDGING, not_repeated=("take_over",))
def paper(
    run: PathLike,
    account: PathLike,
    *overrides: str,
    start: str | None = None,
    take_over: bool = False,
) -> PaperAccount:
    """Advance a paper account over the bars that it has not seen.

    Args:
        run: the folder of a run, a walk-forward or a policy.
        account: the account's file, such as paper.db.
        start: the time at which a new account starts; by default the newest bar.
        take_over: let a policy or settings that are new to the account take over.

    Examples:
        paper run=runs/first account=paper.db data.path=prices.csv out=runs/paper
    """
    path = Path(account).expanduser()
    experiment = open_experiment(run, overrides, path, take_over)
    config, needs_result = experiment.config, not progress.is_shown()
    ticket, result = advance_paper_account(experiment, path, start, needs_result, take_over)
    if progress.is_shown():
        progress.show(ticket.report(config, result))
    if result is not None and config.out is not None:
        announce(None, named_folder(config))
    return PaperAccount(ticket.orders, result)
