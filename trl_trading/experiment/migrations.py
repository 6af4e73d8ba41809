"""Upgrading what earlier releases stored to today's format, as it is opened.

Each function takes stored content and returns today's. No other module knows an earlier format, and
none writes one. A key that was added since gets the value that the run was trained with.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pandas as pd

from trl_trading.data import clock
from trl_trading.evaluation.result import excess_returns
from trl_trading.experiment.code import code_digests, named_parts, source_digest
from trl_trading.experiment.config import Config, Node
from trl_trading.policies.agent import TrainingRecord
from trl_trading.stats.metrics import MONTHLY
from trl_trading.stats.verdict import Verdict
from trl_trading.utils import storage
from trl_trading.utils.storage import FORMAT

_FILES_KEYS: Node = {"fields": {}, "values": "prices", "drop_suspects": False, "repair": False}
_FILES_KEYS |= dict.fromkeys(("calendar", "info", "universe", "fx"))
_ENV_KEYS: Node = {"futures": False, "roll_cost": 0.0, "short_rate": 0.0, "max_group": {}}
_ENV_KEYS |= dict.fromkeys(("session", "timezone", "max_net", "max_beta", "beta_bars", "rate_unit"))
_ENV_KEYS |= {"target_volatility": None, "volatility_bars": None, "check_rates": False}
_ENV_KEYS |= {"order_type": "market", "limit_offset": 0.0, "maker_fee": None, "tick_size": None}
_ENV_KEYS |= {"currency": None, "rounding": "nearest"}
# What the keys that are now null by default were in formats 1 and 2.
_EARLIER_DEFAULTS: dict[str, Node] = {
    "data": {"drop_suspects": False},
    "env": {"fee": 0.001, "multiplier": 1.0, "rate_unit": "fraction", "timezone": "UTC"}
    | {"funding_hours": 8.0}
    | dict.fromkeys(("spread", "roll_cost", "funding_rate", "borrow_rate"), 0.0)
    | dict.fromkeys(("cash_rate", "loan_rate", "short_rate"), 0.0),
}
_UNRECORDED = "The account does not record whether its earlier policy was checked for look-ahead."


def config(node: Node) -> Node:
    """Upgrade a whole config. Those of formats 1 and 2 have no `task`."""
    if "task" in node:
        return node
    data = node.get("data") or {}
    if data.get("_target_") == "trl_trading.data.Files":
        data = data | {key: value for key, value in _FILES_KEYS.items() if key not in data}
    data = data and data | {"trusted": data.get("trusted", [])}
    task = {"_target_": _task(node["env"]["_target_"])}
    return node | {"task": task, "data": data, "env": _env(node["env"], data)}


def _task(env: str) -> str:
    return f"trl_trading.tasks.{'Generic' if env == 'trl_trading.envs.Gym' else 'Trading'}Task"


def _env(env: Node, data: Node) -> Node:
    if "flatten_at" not in env or "check_rates" in env:
        return env
    env = env | {key: value for key, value in _ENV_KEYS.items() if key not in env}
    if any(isinstance(env[name], str) for name in ("cash_rate", "loan_rate", "short_rate")):
        env["rate_unit"] = "fraction"
    # Its times of day were on the bars' own clock. Only a calendar makes that another than UTC.
    is_timed = env["flatten_at"] or env["session"] or env["start_at"]
    if is_timed and (data.get("timezone") or not data.get("calendar")):
        env["timezone"] = env["timezone"] or "UTC"
    return env


def repeated(now: Config, stored: Config) -> Config:
    """Give a command that is repeated on an earlier release's run the defaults that it had."""
    if stored.env.get("check_rates", True):
        return now
    nodes = {"env": now.env | {"check_rates": False}, "data": dict(now.data)}
    for group, defaults in _EARLIER_DEFAULTS.items():
        for key, value in defaults.items():
            if nodes[group].get(key, value) is None and vars(stored)[group].get(key) == value:
                nodes[group][key] = value
    is_default = now.selection == "best" and stored.selection in (None, "significant")
    selection = stored.selection if is_default else now.selection
    return replace(now, env=nodes["env"], data=nodes["data"], selection=selection)


def _identity(identity: Node) -> Node:
    identity = {k: v for k, v in identity.items() if k != "env.timezone" or v is not None}
    usual = {"loss.optimizer._target_": "torch.optim.Adam"}
    return usual | {"task._target_": _task(identity["env._target_"])} | identity


def _code(digests: dict[str, str]) -> dict[str, str]:
    """Format 2 hashed a part's own text alone. A part with that text counts as unedited."""
    upgraded = dict(digests)
    for name, digest in digests.items():
        for part in named_parts({"_target_": name}):
            with suppress(OSError, TypeError):
                upgraded |= code_digests([part]) if source_digest(part) == digest else {}
    return upgraded


def _warnings(warnings: Sequence[str] | None) -> list[str]:
    """Add the remedy by which `data.trusted` recognises a suspicion about a column."""
    remedy = r"\g<0> If so, set data.trusted=[\1]."
    return [re.sub(r"^The column '(.*?)' may hold.*", remedy, text) for text in warnings or ()]


def policy(saved: Node) -> Node:
    """Upgrade `policy.json`."""
    if saved["format"] == FORMAT:
        return saved
    node, market = config(saved["config"]), saved["market"]
    usual = {"start": None, "seed": node["data"].get("seed"), "is_fitted": True}
    return (
        {"members": [], "speeds": []}
        | saved
        | {
            "config": node,
            "market": market and usual | market,
            "code": _code(saved.get("code", {})),
            "warnings": _warnings(saved.get("warnings")),
        }
    )


def run(info: Node) -> Node:
    """Upgrade `run.json`."""
    if info["format"] == FORMAT:
        return info
    return {"speeds": [], "code": {}} | info | {"warnings": _warnings(info.get("warnings"))}


def walkforward(info: Node) -> Node:
    """Upgrade `walkforward.json`."""
    if info["format"] == FORMAT:
        return info
    return info | {"code": {}, "identity": _identity(info["identity"])}


def checkpoint(state: Node) -> Node:
    if state["format"] == FORMAT:
        return state
    trainer, identity = {"attributes": "{}"} | state["trainer"], _identity(state["identity"])
    return {"fits": []} | state | {"trainer": trainer, "identity": identity}


def account(stored: Node, data: Node, digest: str, record: TrainingRecord, code: Node) -> Node:
    """Upgrade an account's metadata, given what is known of the policy at hand."""
    if "format" in stored:
        return stored
    settings = stored["settings"] | {"env": _env(stored["settings"]["env"], data)}
    identity = {k: v for k, v in stored["identity"].items() if k != "env.timezone" or v is not None}
    is_same = stored["policy"] == digest
    warnings = [_UNRECORDED] if "earlier" in stored or not is_same else []
    usual: Node = {"earlier": [], "trained_until": record.end, "handover": None}
    usual |= {"code": code, "calendar": None, "newest_bar": None, "run_settings": {}}
    usual |= {"drop_suspects": data.get("drop_suspects")}
    upgraded = {"format": FORMAT, "settings": settings, "identity": identity}
    return usual | stored | upgraded | {"warnings": [*warnings, *record.warnings * is_same]}


def broker_facts(stored: Node) -> Node:
    """Upgrade what an account knows of its broker. One at Bybit or OKX goes on by hand."""
    if "allow_margin" in stored or "setup" not in stored:
        return stored
    facts = stored | {"allow_margin": stored["setup"]["on_margin"]}
    if stored["broker"] in ("Ccxt bybit", "Ccxt okx"):
        facts |= {"broker": "Manual", "live": False, "settled_until": stored.get("reconciled")}
    return facts


def verdict(stored: Node) -> Node:
    """Upgrade `verdict.json`. An edge that was only warned about is withheld."""
    if "trusted" in stored:
        return stored
    stored = stored | {"warnings": _warnings(stored.get("warnings")), "trusted": []}
    doubts = [w for w in stored["warnings"] if re.search("probably interest|bounce cannot be", w)]
    if stored["verdict"] != "edge" or not doubts:
        return stored
    reason = f"the alpha is significant, but in doubt. {doubts[0]}"
    return (
        stored
        | vars(Verdict("edge", "").doubted(reason))
        | {key: stored[key] for key in stored.keys() - {"verdict", "sentence", "withheld"}}
    )


def needs_backtest(folder: Path) -> bool:
    """Whether a test result lacks its doubts, which only a new back-test can measure."""
    file = folder / "verdict.json"
    return not file.is_file() or "trusted" not in storage.read_json(file)


def result(folder: Path, tables: dict[str, pd.DataFrame], env: Node) -> dict[str, pd.DataFrame]:
    """Add the tables that a result folder of format 1 lacks, at the rates of its `env`."""
    if "excess_returns" in tables:
        return tables
    equity, weights = tables["equity"], tables["weights"]
    years = clock.years_between(pd.DatetimeIndex(equity.index))
    with storage.reading(folder / "excess_returns.csv"):
        benchmarks = tables.get("benchmarks")
        benchmarks = equity["equal_weight"].to_frame(MONTHLY) if benchmarks is None else benchmarks
        cash, loan = ((1 + env.get(f"{name}_rate", 0.0)) ** years - 1 for name in ("cash", "loan"))
        excess = excess_returns(equity, benchmarks, weights, cash, loan)
    return tables | {"benchmarks": benchmarks, "excess_returns": excess}
