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
        "train, back-test on unseen periods beside the baselines, write a run folder",
        (
            "train",
            "train data.path=prices.csv env.fee=0.0005 out=runs/first",
            "train data=planted env.short=true",
            "train -m loss=ppo,sac seed=0,1,2 out=runs/sweep",
        ),
    ),
    "resume": Command(
        "continue a run in place, to its own budget or a larger one",
        ("resume run=runs/first", "resume run=runs/first frames=2000000"),
        {"run": None, "jobs": None},
    ),
    "backtest": Command(
        "back-test a run, a walk-forward or a strategy, or replay given actions",
        (
            "backtest run=runs/first env.fee=0.002 'benchmark=[buy_and_hold,trend]'",
            "backtest strategy=trend data.path=prices.csv env.short=true",
            "backtest actions=mine.csv data.path=prices.csv",
        ),
        {"run": None, "actions": None},
    ),
    "explain": Command(
        "say which inputs a policy depends on, and where its profit came from",
        ("explain run=runs/first",),
        {"run": None, "period": "valid"},
    ),
    "inspect": Command(
        "run an episode without learning; show observations, actions, fills and rewards",
        ("inspect data.path=prices.csv", "inspect run=runs/first steps=10"),
        {"run": None, "steps": 5},
    ),
    "data": Command(
        "say how a file was understood, and what is odd in it",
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
        "check a pipeline for look-ahead; exit with 1 if there is any",
        ("audit data.path=prices.csv +transforms.mine._target_=my_module.Mine",),
        {"run": None},
    ),
    "walkforward": Command(
        "retrain and trade forward, fold by fold, in one account",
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
        "rank a sweep's runs on validation, and say whether the best is more than luck",
        ("compare runs=runs/sweep", "compare runs=runs/sweep env.spread=0.0005"),
        {"runs": None},
    ),
    "orders": Command(
        "say what to trade after the newest bar, for given holdings or a paper account",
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
        "write a policy through torch.export and as ONNX, for use without this package",
        ("export run=runs/first out=exported",),
        {"run": None},
    ),
}


def usage(name: str | None = None) -> str:
    chosen = COMMANDS if name is None else {name: COMMANDS[name]}
    lines = [f"usage: trl-trading {name or 'COMMAND'} [-m] [--config-dir DIR] [key=value ...]", ""]
    lines += [f"  {each:<12} {command.does}" for each, command in chosen.items()]
    if name and (own := COMMANDS[name].arguments):
        lines += ["", f"its own keys: {', '.join(own)}"]
    lines += ["", "examples:"]
    lines += [f"  trl-trading {line}" for command in chosen.values() for line in command.examples]
    lines += [
        "",
        "options:",
        "  -m                sweep over comma-separated values",
        "  --config PATH     start `train` or `walkforward` from a config.yaml or a run folder",
        "  --config-dir DIR  look for options of your own in DIR too",
        "  --cfg job         print the config with all its keys, and do nothing else",
    ]
    return "\n".join(lines)
