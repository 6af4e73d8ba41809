"""The `orders` command."""

from pathlib import Path

import pandas as pd

from trl_trading.commands._command import command
from trl_trading.experiment.experiment import PathLike
from trl_trading.experiment.key_sets import HOLDINGS, SAVED, check_keys
from trl_trading.live.account import open_experiment
from trl_trading.live.paper_account import next_orders, orders_folder, write_orders
from trl_trading.utils import progress


@command(SAVED, writes=True)
def orders(
    run: PathLike,
    *overrides: str,
    holdings: PathLike | None = None,
    account: PathLike | None = None,
) -> pd.DataFrame:
    """List the orders after the newest bar, for your holdings or a paper account.

    In Python, it returns the content of `orders.csv`, and writes that only with "out=...".

    Args:
        run: the folder of a run, a walk-forward or a policy.
        holdings: a file with the columns asset and quantity, and a row for cash.
        account: a paper account's file.

    Examples:
        orders run=runs/first data.path=prices.csv holdings=held.csv
        orders run=runs/first data.path=prices.csv account=paper.db
    """
    if holdings is not None:
        check_keys("orders holdings=", overrides, SAVED - HOLDINGS)
    held, path = (None if each is None else Path(each).expanduser() for each in (holdings, account))
    experiment = open_experiment(run, overrides, path)
    folder = None if experiment.config.out is None else orders_folder(experiment.config)
    ticket = next_orders(experiment, held, path)
    progress.show(ticket.report(experiment.config))
    if folder is not None:
        progress.say(f"Wrote {write_orders(ticket, folder)}.")
    return ticket.orders
