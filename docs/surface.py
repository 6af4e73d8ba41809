"""The public surface, read from the code. The reference shows it, and a test pins it."""

import inspect
import pkgutil
from functools import cache
from importlib import import_module

from omegaconf import OmegaConf

import trl_trading as tt
from trl_trading import aliases, keys
from trl_trading.app.compose import compose_from
from trl_trading.app.usage import COMMANDS
from trl_trading.config.schema import CONF

PACKAGES = ("data", "envs", "transforms", "policies", "losses", "strategies", "training")
PACKAGES = (*PACKAGES, "evaluation", "live.brokers", "gym")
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
    "TradingEnv": "bars period account scheme state",
    "State": "bar cash position price tradable equity peak weights orders_for",
    "Orders": "quantity reason stop take",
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
    "Trainer": "run rounds curve frames stop learner",
    "Logger": "open write close",
    "Broker": "connect balance submit find_order cancel activities prices clock round_quantity",
    "AccountSetup": "path assets multipliers on_margin cash holdings",
    "Order": "client_id asset quantity reduce_only decided_at id",
    "Result": """equity trades unfilled weights metrics bars_per_year stress verdict save
        plot folder folds""",
    "Verdict": "verdict sentence p_value edge edge_interval sharpe_interval years_needed warnings",
}
# Users are given these, and do not make them.
GIVEN = ("Bars", "Periods", "Policy", "Result", "Specs", "State", "Verdict")
GIVEN = (*GIVEN, "AccountSetup", "Order")

# Their `account` and `algorithm` have had no other name.
_NEVER_RENAMED = ("paper", "trade", "Trainer")


def names(module, released=False):
    """Today's public names, and with `released` their aliases too."""
    home, hidden = import_module(module), () if released else aliases.NAMES.get(module, ())
    return {name: getattr(home, name) for name in home.__all__ if name not in hidden}


def parameters(part):
    """Those that a user may pass."""
    made = part.__init__ if inspect.isclass(part) else part
    if part.__name__ in GIVEN or not getattr(made, "__module__", "").startswith("trl_trading"):
        return []
    found = inspect.signature(made).parameters
    return [each for name, each in found.items() if name not in ("self", "shared")]


def options(group):
    files = (CONF / group).glob("*.yaml")
    return sorted(file.stem for file in files if file.stem not in ("account", "common"))


@cache
def defaults(group, option):
    """The option's keys with their values, before any is resolved."""
    return OmegaConf.to_container(compose_from("config", [f"{group}={option}"])[group])


def target(node):
    return pkgutil.resolve_name(node["_target_"])


def facts():
    """Words by subject. Each is something that a user's program may depend on."""
    found = {f"command {name}": list(command.arguments) for name, command in COMMANDS.items()}
    found["config"] = list(tt.compose())
    found["config preset"] = options("preset")
    for option in options("broker"):
        found[f"config broker={option}"] = _dotted(OmegaConf.load(CONF / f"broker/{option}.yaml"))
    for group in GROUPS:
        for option in options(group):
            found[f"config {group}={option}"] = _dotted(defaults(group, option))
    found["trl_trading.keys"] = [f"{k}={v}" for k, v in vars(keys).items() if k in keys.__all__]
    for module in MODULES:
        for name, part in names(module, released=True).items():
            found[f"{module}.{name}"] = _words(parameters(part), name not in _NEVER_RENAMED)
            members = MEMBERS.get(aliases.NAMES.get(module, {}).get(name, name), "").split()
            for member in members + [k for k, v in aliases.ARGUMENTS.items() if v in members]:
                assert _has(part, member), f"{name} has lost {member}"
                value = inspect.getattr_static(part, member, None)
                found[f"{module}.{name}"].append(f".{member}")
                if inspect.isfunction(value):
                    found[f"{module}.{name}.{member}"] = _words(parameters(value))
    return found


def _words(parameters, with_aliases=True):
    """`2:fee=` is the third by position and optional, `fee=` is by name alone."""
    return [
        ("" if each.kind == each.KEYWORD_ONLY else f"{index}:")
        + name
        + ("" if each.default is each.empty else "=")
        for index, each in enumerate(parameters)
        for name in (each.name, *(k for k, v in aliases.ARGUMENTS.items() if v == each.name))
        if with_aliases or name == each.name
    ]


def _has(cls, member):
    own = (each for each in cls.__mro__ if each.__module__.startswith("trl_trading"))
    return hasattr(cls, member) or any(
        member in inspect.get_annotations(each)
        or member in getattr(getattr(inspect.unwrap(each.__init__), "__code__", 0), "co_names", ())
        for each in own
    )


def _dotted(node, prefix=""):
    found = []
    for key, value in node.items():
        if not key.startswith("_"):
            found += [prefix + key, *(_dotted(value, f"{key}.") if isinstance(value, dict) else ())]
    return found
