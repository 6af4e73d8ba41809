"""The commands: what each takes, and its help."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Command:
    """A command's help text and arguments.

    Attributes:
        arguments: the keys that it takes beside the config's, with their defaults.
    """

    does: str
    examples: tuple[str, ...]
    arguments: dict[str, Any] = field(default_factory=dict)


COMMANDS = {
    "train": Command(
        "train a policy, back-test it out of sample, and write a run folder",
        (
            "train",
            "train data.path=prices.csv env.fee=0.0005 out=runs/first",
            "train data=planted env.short=true",
            "train -m loss=ppo,sac seed=0,1,2 out=runs/sweep",
        ),
    ),
    "resume": Command(
        "continue an interrupted run, or extend a run to a larger budget",
        ("resume run=runs/first", "resume run=runs/first frames=2000000"),
        {"run": None, "jobs": None},
    ),
    "backtest": Command(
        "back-test a run, a walk-forward or a strategy, or replay a file of actions",
        (
            "backtest run=runs/first env.fee=0.002 'benchmark=[buy_and_hold,trend]'",
            "backtest strategy=trend data.path=prices.csv env.short=true",
            "backtest actions=mine.csv data.path=prices.csv",
        ),
        {"run": None, "actions": None},
    ),
    "explain": Command(
        "show a policy's feature importances and its profit attribution",
        ("explain run=runs/first",),
        {"run": None, "period": "valid"},
    ),
    "inspect": Command(
        "run an episode without learning; show observations, actions, fills and rewards",
        ("inspect data.path=prices.csv", "inspect run=runs/first steps=10"),
        {"run": None, "steps": 5},
    ),
    "data": Command(
        "show how a price file is read, and check its data quality",
        ("data data.path=prices.csv", "data data.path=ticks.csv data.bar=1min out=bars.parquet"),
    ),
    "download": Command(
        "fetch bars from Yahoo or a crypto exchange into a file, or extend it",
        (
            "download 'data.assets=[AAPL,MSFT]' data.start=2010-01-01 out=prices.csv",
            "download vendor=binance 'data.assets=[BTC/USDT]' data.bar=1h out=btc.csv",
        ),
        {"vendor": "yahoo"},
    ),
    "audit": Command(
        "check the transforms and columns for look-ahead bias; exit with 1 on a leak",
        ("audit data.path=prices.csv +transforms.mine._target_=my_module.Mine",),
        {"run": None},
    ),
    "walkforward": Command(
        "run a walk-forward test: retrain for each fold, and trade all folds in one account",
        (
            "walkforward data.path=prices.csv data.test_start=2018-01-01 test_bars=126 jobs=2",
            "walkforward 'candidates=[ppo,a2c,ddpg]' out=runs/ensemble",
        ),
        {
            **dict.fromkeys(("candidates", "train_bars", "valid_bars", "test_bars")),
            "ensemble": "best",
            "gap": 5,
            "warm_start": False,
            "jobs": 1,
        },
    ),
    "compare": Command(
        "rank a sweep's runs on validation, and test the best config once",
        ("compare runs=runs/sweep", "compare runs=runs/sweep env.spread=0.0005"),
        {"runs": None},
    ),
    "orders": Command(
        "list the orders after the newest bar, for your holdings or a paper account",
        (
            "orders run=runs/first data.path=prices.csv holdings=held.csv",
            "orders run=runs/first data.path=prices.csv account=paper.db",
        ),
        {"run": None, "holdings": None, "account": None},
    ),
    "paper": Command(
        "advance a paper account over the bars that it has not seen",
        ("paper run=runs/first account=paper.db data.path=prices.csv out=runs/paper",),
        {"run": None, "account": None, "start": None, "take_over": False},
    ),
    "trade": Command(
        "reconcile with a broker, decide on the newest bar, and with send=true send the orders",
        (
            "trade run=runs/first account=alpaca.db broker=alpaca data.path=prices.csv",
            "trade run=runs/first account=alpaca.db broker=alpaca send=true max_order=50000",
        ),
        {
            **dict.fromkeys(("run", "account", "broker")),
            "send": False,
            "wait": 10.0,
            **dict.fromkeys(("max_order", "max_turnover")),
            "max_loss": 0.2,
            "max_price_gap": 0.1,
            "cash_buffer": 0.0,
            **dict.fromkeys(("allow_stale", "allow_suspect", "accept", "take_over"), False),
            "halt": None,
            "close_all": False,
        },
    ),
    "export": Command(
        "export a policy with torch.export and as ONNX, for use without this package",
        ("export run=runs/first out=exported",),
        {"run": None},
    ),
}


_MEANINGS = {  # of the commands' own keys
    "run": "the folder of a run, a walk-forward or a policy",
    "runs": "the folder of a sweep, or a list of folders",
    "actions": "a file with a time column, and a column of actions for each asset",
    "period": "the period to explain: train, valid or test",
    "steps": "the number of decisions to print",
    "vendor": "yahoo, or the name of an exchange in ccxt",
    "candidates": "the losses or strategies that each fold selects from",
    "train_bars": "the length of a rolling training window; by default all earlier bars",
    "valid_bars": "the length of a validation window; by default test_bars",
    "test_bars": "the length of a test window; by default a quarter of the test, at most a year",
    "ensemble": "trade the best candidate, or the average of their actions",
    "gap": "the bars that are left out between windows",
    "warm_start": "start each fold from the previous fold's networks",
    "jobs": "the number of processes that train a walk-forward's folds",
    "holdings": "a file with the columns asset and quantity, and a row for cash",
    "account": "the account's file, such as paper.db",
    "start": "the time at which a new account starts; by default the newest bar",
}


def _described(key: str, default: Any) -> str:
    shown = "" if default is None else str(default).lower()
    return f"  {f'{key}={shown}':<20} {_MEANINGS.get(key, '')}"


def usage(name: str | None = None) -> str:
    chosen = COMMANDS if name is None else {name: COMMANDS[name]}
    lines = [f"usage: trl-trading {name or 'COMMAND'} [-m] [--config-dir DIR] [key=value ...]", ""]
    lines += [f"  {each:<12} {command.does}" for each, command in chosen.items()]
    if name and (own := COMMANDS[name].arguments):
        lines += ["", "its own keys:", *(_described(key, value) for key, value in own.items())]
    lines += ["", "examples:"]
    lines += [f"  trl-trading {line}" for command in chosen.values() for line in command.examples]
    lines += [
        "",
        "options:",
        "  -m                sweep over comma-separated values",
        "  --config PATH     start `train` or `walkforward` from a config.yaml or a run folder",
        "  --config-dir DIR  also look in DIR for Hydra config options of your own",
        "  --cfg job         print the config with all its keys, and exit",
        "  --version         print the version, and exit",
        "",
        "Settings are key=value, and costs and rates are fractions: env.fee=0.001 is 0.1%.",
        "`trl-trading COMMAND --help` explains a command's own keys.",
    ]
    return "\n".join(lines)
