"""The `trade` command."""

from collections.abc import Sequence
from pathlib import Path

from trl_trading.commands._command import announce, command
from trl_trading.errors import UserError
from trl_trading.experiment.compose import compose_from, primary
from trl_trading.experiment.config import resolved
from trl_trading.experiment.experiment import PathLike
from trl_trading.experiment.instantiate import instantiate
from trl_trading.experiment.key_sets import JUDGING, SAVED
from trl_trading.experiment.overrides import key_of
from trl_trading.experiment.run_folder import named_folder
from trl_trading.live.account import open_experiment
from trl_trading.live.brokers import Broker
from trl_trading.live.connection import SECRET_NAME
from trl_trading.live.limits import Limits
from trl_trading.live.trade import BrokerAccount, TradeOptions, set_switches, trade_account
from trl_trading.utils import progress
from trl_trading.utils.options import Fraction, NonNegative, Positive, Share

# The command in a report must not trade for whoever copies it.
_ACTIONS = ("send", "halt", "close_all", "accept", "take_over")


@command(SAVED | JUDGING | {"broker"}, not_repeated=_ACTIONS)
def trade(
    run: PathLike,
    account: PathLike,
    *overrides: str,
    broker: Broker | str | None = None,
    send: bool = False,
    wait: NonNegative = 10.0,
    max_order: Positive | None = None,
    max_turnover: Positive | None = None,
    max_loss: Share | None = 0.2,
    max_price_gap: Positive | None = 0.1,
    cash_buffer: Fraction = 0.0,
    allow_stale: bool = False,
    allow_suspect: bool = False,
    accept: bool = False,
    take_over: bool = False,
    halt: bool | None = None,
    close_all: bool = False,
) -> BrokerAccount:
    """Reconcile with a broker, decide on the newest bar, and with send=true send the orders.

    Args:
        run: the folder of a run, a walk-forward or a policy.
        account: the account's file, such as live.db.
        broker: alpaca, ccxt, manual or a class of your own; in Python, also an adapter.
        send: send the orders. Without it, the call is a dry run.
        wait: the seconds to wait for sales to fill while the market is open.
        max_order: the most that one order may be worth.
        max_turnover: the most that a day's orders may be worth, as a multiple of equity.
        max_loss: after this loss in a day, no order may add to a position.
        max_price_gap: the most that the broker's price may differ from the last close.
        cash_buffer: the fraction of the buying power to leave unused.
        allow_stale: trade although the newest bar is stale.
        allow_suspect: trade although a new bar is suspect.
        accept: accept the broker's figures after a difference.
        take_over: let a policy or settings that are new to the account take over.
        halt: true halts trading, until a call has false.
        close_all: with send=true, halt and close every position.

    Examples:
        trade run=runs/first account=alpaca.db broker=alpaca data.path=prices.csv
        trade run=runs/first account=alpaca.db broker=alpaca send=true max_order=50000
    """
    path, options = (
        Path(account).expanduser(),
        TradeOptions(send, wait, halt, close_all, accept, take_over),
    )
    limits = Limits(**{k: v for k, v in locals().items() if k in Limits.__annotations__})
    own = [word for word in overrides if key_of(word).startswith("broker.")]
    set_switches(path, options)
    try:
        experiment = open_experiment(run, [w for w in overrides if w not in own], path, take_over)
        adapter, needs_result = make_broker(broker, own), not progress.is_shown()
        found, report = trade_account(experiment, path, adapter, options, limits, needs_result)
    except UserError as error:
        if halt or (close_all and send):
            raise UserError(f"Trading is halted, but the rest was not done. {error}") from None
        raise
    progress.show(report)
    if found.result is not None and experiment.config.out is not None:
        announce(None, named_folder(experiment.config))
    return found


def make_broker(given: Broker | str | None, overrides: Sequence[str]) -> Broker:
    if isinstance(given, Broker):
        if overrides:
            raise UserError("An adapter takes the place of all broker overrides. Leave them out.")
        return given
    if given is None:
        raise UserError("Say where orders go, with broker=alpaca, broker=ccxt or broker=manual.")
    node = resolved(compose_from(primary({}, "broker"), [f"broker={given}", *overrides]))["broker"]
    if secret := next(filter(SECRET_NAME.search, node), None):
        raise UserError(f"broker.{secret} would put a key in the config. Export it instead.")
    return instantiate(node, "broker", Broker)
