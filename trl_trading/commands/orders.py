"""The `orders` command."""

from pathlib import Path

import pandas as pd

from trl_trading.commands._command import command
from trl_trading.data.bars import FX
from trl_trading.data.currencies import USUAL_CURRENCY
from trl_trading.envs.rules import MaxDrawdown, ProfitTarget
from trl_trading.envs.transformed import pipeline
from trl_trading.errors import UserError
from trl_trading.experiment.build import env_classes
from trl_trading.experiment.experiment import Experiment, PathLike
from trl_trading.experiment.key_sets import HOLDINGS, SAVED, check_keys
from trl_trading.live.account import LiveAccount
from trl_trading.live.brokers.exports import read_holdings
from trl_trading.live.checks import Allowed
from trl_trading.live.executors.simulator import Simulator
from trl_trading.live.metadata import account_bars, newest_bars, open_experiment
from trl_trading.live.outputs import conclude, orders_folder, write_orders
from trl_trading.live.parents import child_orders
from trl_trading.live.session import TradingSession
from trl_trading.policies.policy import Policy
from trl_trading.reporting.execution import child_orders_report
from trl_trading.tasks.base import make_task
from trl_trading.tasks.execution import ExecutionTask
from trl_trading.transforms.account import AccountHistory, Feedback
from trl_trading.transforms.features import MarketFeature
from trl_trading.utils import progress
from trl_trading.utils.parts import is_pure


@command(SAVED, writes=True)
def orders(
    run: PathLike,
    *overrides: str,
    holdings: PathLike | None = None,
    account: PathLike | None = None,
    parents: PathLike | None = None,
    allow_stale: bool = False,
    allow_partial: bool = False,
    allow_suspect: bool = False,
) -> pd.DataFrame:
    """List the orders after the newest bar, for your holdings or a paper account.

    In Python, it returns the content of `orders.csv`, and writes that only with "out=...".

    Args:
        run: the folder of a run, a walk-forward or a policy.
        holdings: your broker's export of positions, or a file of asset and quantity with cash.
        account: a paper account's file.
        parents: for an execution run, a file of asset, side, quantity and done.
        allow_stale: decide although the newest bar is stale.
        allow_partial: decide although the newest bar is incomplete, or a signal is late.
        allow_suspect: decide although a new bar is suspect.

    Examples:
        orders run=runs/first data.path=prices.csv holdings=held.csv
        orders run=runs/first data.path=prices.csv account=paper.db
    """
    if holdings and account:
        raise UserError("An account has its own holdings. Give holdings= or account=, not both.")
    if holdings is not None:
        check_keys("orders holdings=", overrides, SAVED - HOLDINGS)
    path = None if account is None else Path(account).expanduser()
    experiment = open_experiment(run, overrides, path)
    folder = None if experiment.config.out is None else orders_folder(experiment.config)
    if isinstance(task := make_task(experiment), ExecutionTask) and not (holdings or account):
        return _child_orders(
            task, parents, Allowed(allow_stale, allow_partial, allow_suspect), folder
        )
    if parents is not None:
        raise UserError("parents= goes alone with a run of env=execution. Leave it out.")
    if holdings is not None:
        experiment = _holding(experiment, Path(holdings).expanduser())
    allowed = Allowed(allow_stale or not (holdings or account), allow_partial, allow_suspect)
    is_checked = holdings or account or allow_partial or allow_suspect
    executor = Simulator(
        stores=False, is_older=bool(holdings and experiment.config.env["holdings"])
    )
    with experiment.isolated():
        live = LiveAccount(experiment, executor, path, allowed if is_checked else None)
        if path is not None and live.head is None:
            raise UserError(f"There is no paper account at {path}. Start one with `paper`.")
        live.advance()
        executor.notes[:0] = _notes(live, holdings is not None)
        outcome = conclude(live)
    progress.show(outcome.report)
    if folder is not None:
        progress.say(f"Wrote {write_orders(outcome.orders, folder)}.")
    return outcome.orders


def _child_orders(
    task: ExecutionTask, parents: PathLike | None, allowed: Allowed, folder: Path | None
) -> pd.DataFrame:
    if parents is None:
        raise UserError("An execution run works parent orders. Name their file with parents=FILE.")
    with task.experiment.isolated():
        table = child_orders(task, Path(parents).expanduser(), allowed)
    progress.show(child_orders_report(table))
    if folder is not None:
        progress.say(f"Wrote {write_orders(table, folder)}.")
    return table


def _holding(experiment: Experiment, file: Path) -> Experiment:
    """Return the experiment, with an account that opens with what the file lists."""
    env_classes(experiment.config.env)  # which refuses any other kind of env
    env, bars = experiment.config.env, account_bars(newest_bars(experiment), experiment.saved)
    currency = env["currency"] or (USUAL_CURRENCY if FX in bars else None)
    cash, held = read_holdings(file, bars, env["short"], currency)
    return experiment.configured(env=env | {"cash": cash, "holdings": held or None})


def _notes(live: LiveAccount, has_holdings: bool) -> list[str]:
    if live.path is not None:
        behind = "The account is behind the data. These orders follow what `paper` will record."
        return [behind] if live.update.new_bars else []
    if not has_holdings:
        return ["With no holdings= or account=, these are the first orders of a new account."]
    if not (assumed := _assumptions(live.update.session)):
        return []
    return [
        f"A holdings file has no memory, so it is assumed that {'; that '.join(assumed)}. With "
        "account=, a paper account gives all of that exactly."
    ]


def _assumptions(session: TradingSession) -> list[str]:
    """List what the policy or the rules need to know that a holdings file does not say."""
    base, transforms, agent = session.base, pipeline(session.env), session.agent
    external = [t for t in transforms if not is_pure(t) and not isinstance(t, MarketFeature)]
    assumptions = {
        "the recurrent state is zero": isinstance(agent, Policy) and agent.state_size,
        "positions were entered at the newest close, with no stop set": base.needs.stops,
        "the account has had no drawdown and no profit": any(
            isinstance(rule, MaxDrawdown | ProfitTarget) for rule in base.rules
        ),
        "the account has no history": any(
            isinstance(each, AccountHistory | Feedback) for each in transforms
        ),
        "the newest bar is one to decide on": base.schedule.multiple > 1,
        **{f"{type(each).__name__} starts afresh": True for each in external},
    }
    return [text for text, applies in assumptions.items() if applies]
