"""The public surface, read from the code. The reference shows it."""

import inspect
import pkgutil
from functools import cache
from importlib import import_module

from omegaconf import OmegaConf

from trl_trading.experiment.compose import compose_from
from trl_trading.experiment.config import CONF

PACKAGES = ("data", "envs", "transforms", "policies", "losses", "strategies", "training")
PACKAGES = (*PACKAGES, "evaluation", "reporting", "tasks", "live.brokers", "gym")
MODULES = ("trl_trading", *(f"trl_trading.{name}" for name in PACKAGES))
GROUPS = ("data", "env", "transforms", "policy", "loss", "strategy", "collector", "logger")
# Of a public class, these are public, besides its constructor and what it has from torch, TorchRL
# or gymnasium. Its subclasses have them too.
MEMBERS = {
    "Bars": "times assets fields stamp priced bar_size bars_per_year closed_at array head to_frame"
    " info members investable",
    "Strategy": "fit weights",
    "Run": "path info policy curve",
    "Callback": "on_start on_round on_validation on_end",
    "Period": "name start stop fit",
    "Periods": "train valid test",
    "TradingEnv": "bars period account scheme state extra_cost",
    "DataSource": "load is_synthetic",
    "GenericTask": "bars period base_env transformed baselines metrics",
    "State": "bar cash position price tradable equity peak weights orders_for",
    "Orders": "quantity reason stop take limit",
    "ActionScheme": "prepare orders",
    "MarketFeature": "compute lookback",
    "Observation": "env prepare shape observe",
    "Reward": "env prepare reward",
    "Penalty": "env prepare penalty",
    "Overlay": "env prepare adjust",
    "PotentialShaping": "potential",
    "Standardize": "fit",
    "Encoder": "specs width per_asset size flat",
    "Specs": "observations actions choices assets of",
    "Networks": "specs encoder policy",
    "StochasticActor": "get_dist",
    "Algorithm": "learner build utility",
    "OnPolicy": "objective",
    "Learner": "policy loss update",
    "AuxiliaryLoss": "build",
    "AuxiliaryLossModule": "learner actor features",
    "Trainer": "run rounds curve frames stop learner env",
    "Task": "experiment config make_env validation evaluate report check audit joint_verdict",
    "Logger": "open write close",
    "Broker": "connect balance submit find_order cancel activities prices clock round_quantity"
    " max_quantity tick_size takes_limit_orders",
    "AccountSetup": "path assets multipliers on_margin cash holdings",
    "Order": "client_id asset quantity reduce_only decided_at id limit_price",
    "Result": """equity trades unfilled weights metrics bars_per_year stress verdict save
        plot folder folds""",
    "Verdict": "verdict sentence p_value edge edge_interval sharpe_interval years_needed warnings",
}
# Users are given these, and do not make them.
GIVEN = ("Bars", "Periods", "Policy", "Result", "Specs", "State", "Verdict")
GIVEN = (*GIVEN, "AccountSetup", "Order")


def names(module):
    home = import_module(module)
    return {name: getattr(home, name) for name in home.__all__}


def parameters(part):
    """Those that a user may pass."""
    made = part.__init__ if inspect.isclass(part) else part
    if part.__name__ in GIVEN or not getattr(made, "__module__", "").startswith("trl_trading"):
        return []
    found = inspect.signature(made).parameters
    return [each for name, each in found.items() if name not in ("self", "shared")]


def options(group):
    files = (CONF / group).glob("*.yaml")
    return sorted(file.stem for file in files if file.stem not in ("account", "common", "custom"))


@cache
def defaults(group, option):
    """The option's keys with their values, before any is resolved."""
    return OmegaConf.to_container(compose_from("config", [f"{group}={option}"])[group])


def target(node):
    return pkgutil.resolve_name(node["_target_"])


def has(cls, member):
    own = (each for each in cls.__mro__ if each.__module__.startswith("trl_trading"))
    return hasattr(cls, member) or any(
        member in inspect.get_annotations(each)
        or member in getattr(getattr(inspect.unwrap(each.__init__), "__code__", 0), "co_names", ())
        for each in own
    )
