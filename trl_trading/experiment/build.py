"""Building the env, the transforms, the algorithm and the strategies that a config describes."""

import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from inspect import signature
from pathlib import Path
from typing import Any, Literal

import torch
from omegaconf import OmegaConf
from torchrl.envs import Compose, EnvBase, Transform, TransformedEnv
from torchrl.objectives import LossModule

from trl_trading import envs
from trl_trading.data import Bars, Period, clock
from trl_trading.envs.checks import validate_transforms
from trl_trading.envs.episodes import Episodes
from trl_trading.envs.rules import Rule
from trl_trading.envs.transformed import TransformedTradingEnv, frozen_clone
from trl_trading.errors import OptionError, UserError
from trl_trading.experiment.config import CONF, Config, Node
from trl_trading.experiment.data import data_options
from trl_trading.experiment.instantiate import (
    built_options,
    config_prefix,
    find_class,
    find_target,
    instantiate,
    is_unused,
    node_options,
    pop_fields,
)
from trl_trading.losses import Algorithm, AuxiliaryLoss, Learner, Teacher, from_torchrl
from trl_trading.policies import Encoder, Specs
from trl_trading.policies.policy import EncoderFactory
from trl_trading.strategies import Blend, Forecast, Strategy
from trl_trading.strategies.base import as_strategy
from trl_trading.transforms import (
    Columns,
    ExposureLimits,
    Feedback,
    MarketFeature,
    ScaledReturns,
    TrackingLots,
    VolatilityScaling,
)
from trl_trading.utils.options import suggest, validated
from trl_trading.utils.parts import is_local

log = logging.getLogger(__name__)
_CLOCK_RULES = (envs.FlattenAt, envs.Session)
_RULES: tuple[Any, ...] = (*_CLOCK_RULES, envs.MaxDrawdown, envs.ProfitTarget, envs.MaxTurbulence)
CONSTRAINT_KEYS = ("max_net", "max_beta", "max_group", "beta_bars", "target_volatility", "rounding")
Rounding = Literal["nearest", "tracking"]
ACCOUNT_PARTS = (envs.AccountConfig, envs.RandomEpisodes, *_RULES)
_SCHEMES = ("risk", "shares", "positions", "signals", "brackets")  # besides the default
SHIPPED = sorted(file.stem for file in (CONF / "strategy").glob("*.yaml") if file.stem != "none")


def make_learner(cfg: Mapping[Any, Any] | Config, env: EnvBase) -> Learner:
    """Build the config's `loss` and `policy` for `env`, to pass to `Trainer`."""
    config = Config.within(cfg)
    return make_algorithm(config).learner(env, make_encoder(config))


def make_transforms(config: Config, extra: Sequence[Transform] = ()) -> list[Transform]:
    return list(named_transforms(config, extra).values())


def named_transforms(config: Config, extra: Sequence[Transform] = ()) -> dict[str, Transform]:
    made = {
        f"transforms.{name}": instantiate(node, f"transforms.{name}", Transform)
        for name, node in (config.transforms or {}).items()
        if node is not None and not is_unused(node)
    }
    for key, transform in made.items():
        name = key.partition(".")[2]
        vars(transform)["_config"] = name, (config.transforms or {})[name]  # for `save_run`
    for index, transform in enumerate(extra):
        if not isinstance(transform, Transform):
            raise UserError(f"{transform!r} is not a TorchRL Transform. Pass an instance of one.")
        is_free = transform.__dict__.get("_container") is None
        made[f"transforms[{index}]"] = transform if is_free else frozen_clone(transform)
    shown = {name for each in made.values() if isinstance(each, Columns) for name in each.names}
    shown |= {
        each.carry for each in made.values() if isinstance(each, ScaledReturns) and each.carry
    }
    if hidden := [name for name in data_options(config).features if name not in shown]:
        raise UserError(
            f"data.features has {hidden[0]!r}, but no transform shows it. Leave transforms.columns "
            "as it is, or drop data.features."
        )
    made = _with_constraints(made, config.env)
    return made | {"policy.feedback": Feedback()} if config.policy.get("feedback") else made


def _with_constraints(made: dict[str, Transform], env: Node) -> dict[str, Transform]:
    """Add the overlays that keys of `env` stand for. The last in a pipeline acts first."""

    def overlay(kind: type[Transform]) -> dict[str, Transform]:
        given = {
            k: env[k] for k in signature(kind.__init__).parameters if env.get(k) not in (None, {})
        }
        with config_prefix("env"):
            return {f"env.{next(iter(given))}": kind(**given)} if given else {}

    with config_prefix("env"):
        rounding = validated(
            "rounding", Rounding | None, env.get("rounding") if "cash" in env else None
        )
    made = (
        ({"env.rounding": TrackingLots()} if rounding == "tracking" else {})
        | overlay(ExposureLimits)
        | made
    )
    if env.get("volatility_bars") and not env.get("target_volatility"):
        return made  # it is the scheme's, or `market_env` refuses it
    return made | overlay(VolatilityScaling)


def market_env(
    config: Config,
    bars: Bars,
    period: Period,
    transforms: Sequence[Transform],
    episodes: Episodes | None = None,
) -> TransformedEnv:
    """Build the trading env, passing each flat key of `env` to the part that takes it."""
    node = {name: value for name, value in config.env.items() if name not in CONSTRAINT_KEYS}
    with config_prefix("env"):
        kind, scheme = env_classes(node)
        node = {k: v for k, v in node.items() if k != "scheme"}
        if kind is find_target(node, "env"):
            node["_target_"] = _scheme_target(config.env)
        added = [
            n for n in signature(kind).parameters if n not in signature(envs.TradingEnv).parameters
        ]
        takers: tuple[Any, ...] = (*ACCOUNT_PARTS, scheme)
        names = [
            "num_envs",
            "decide_every",
            *added,
            *(n for t in takers for n in signature(t.__init__).parameters),
        ]
        names = [name for name in names if name not in ("self", "args", "kwargs")]
        is_the_overlays = "volatility_bars" not in names and config.env.get("target_volatility")
        if is_the_overlays or node.get("volatility_bars") is None:
            node.pop("volatility_bars", None)
        node = {name: v for name, v in node.items() if name in names or v is not None}
        if "volatility_bars" in node.keys() - names:
            raise OptionError("volatility_bars", " goes with env=risk or env.target_volatility.")
        if unknown := [name for name in node_options(node) if name not in names]:
            raise OptionError(unknown[0], f" is not an option. {suggest(unknown[0], names)}")
        own = {
            name: node.pop(name) for name in ("num_envs", "decide_every", *added) if name in node
        }
        _check_clock(node, bars)
        zone = {"timezone": node.pop("timezone", None)}
        account = envs.AccountConfig(**pop_fields(node, envs.AccountConfig))
        random_episodes = envs.RandomEpisodes(**pop_fields(node, envs.RandomEpisodes), **zone)
        rules: list[Rule] = []
        for rule in _RULES:
            if given := {k: v for k, v in pop_fields(node, rule).items() if v is not None}:
                rules.append(rule(**given | (zone if rule in _CLOCK_RULES else {})))
        base = _construct(
            kind,
            bars=bars,
            period=period,
            scheme=instantiate(node, "env", envs.ActionScheme),
            account=account,
            rules=rules,
            episodes=episodes or random_episodes,
            device=make_device(config.device),
            seed=config.seed,
            **own,
        )
        validate_transforms(base, transforms)
        env = TransformedTradingEnv(base, Compose(*transforms).to(base.device))
        # Build the tables and plan the episodes now, so that bad input is refused at once.
        _ = env.observation_spec, env.state_spec, base.plan
    return env


def env_classes(node: Node) -> tuple[type[envs.TradingEnv], type[envs.ActionScheme]]:
    """Return the env's class and the action scheme's. `_target_` may name either."""
    if not (
        inspect.isclass(kind := find_target(node, "env")) and issubclass(kind, envs.TradingEnv)
    ):
        if inspect.isclass(kind) and issubclass(kind, EnvBase | envs.Gym):
            remedy = "Add env=custom" if "cash" in node else "Use `train`, `backtest` or `compare`"
            raise UserError(f"This works on a market, not on {kind.__name__}. {remedy}.")
        return envs.TradingEnv, find_class(node, "env", envs.ActionScheme)
    scheme = find_class({"_target_": _scheme_target(node)}, "env.scheme", envs.ActionScheme)
    return find_class(node, "env", envs.TradingEnv), scheme


def _scheme_target(node: Node) -> str:
    """Name the scheme of a subclass of the env: `env.scheme`, or that of the chosen `env=`."""
    options = (OmegaConf.load(CONF / "env" / f"{name}.yaml") for name in _SCHEMES)
    fitting = (option for option in options if {*option} - {"defaults"} <= node.keys())
    return node.get("scheme") or next(fitting, {"_target_": "trl_trading.envs.Weights"})["_target_"]  # type: ignore[index]


def _construct(kind: type[envs.TradingEnv], **arguments: Any) -> envs.TradingEnv:
    try:
        signature(kind).bind(**arguments)
    except TypeError as error:
        raise UserError(
            f"{kind.__name__} cannot be made: {error}. Give its own arguments as +env.NAME=VALUE, "
            "and let it pass **kwargs on to TradingEnv."
        ) from None
    return kind(**arguments).eval()


def make_account(config: Config, bars: Bars | None = None) -> envs.AccountConfig:
    """Return the account's settings as they are stated or, given `bars`, as they are in force."""
    with config_prefix("env"):
        account = envs.AccountConfig(**pop_fields(dict(config.env), envs.AccountConfig))
        return account if bars is None else account.on(bars)


def _check_clock(env: Node, bars: Bars) -> None:
    """Refuse an `env.timezone` that no key uses."""
    timed = [key for key in ("flatten_at", "session", "start_at", "start_days") if env.get(key)]
    if (zone := env.get("timezone")) is None:
        return
    if not timed or bars.bar_size >= clock.DAY:
        raise OptionError(
            "timezone",
            " is the time zone of env.flatten_at, env.session, env.start_at and env.start_days, on "
            "bars shorter than a day. Set one of those keys, or drop it.",
        )
    if bars.zone is None and zone != "UTC":
        log.warning(
            f"The data's times have no time zone, so they are read as times in {zone}. "
            "data.timezone names another."
        )


def make_algorithm(config: Config, teacher: Callable[[str], Teacher] | None = None) -> Algorithm:
    """Build the `Algorithm` of the config's `loss`.

    `teacher` looks up a teacher by name. Without it, the algorithm can only rebuild its policy.
    """

    def taught(node: Node, key: str) -> Node:
        name = node.get(key)
        return node | {key: teacher(name)} if teacher and isinstance(name, str) else node

    if config.strategy:
        raise UserError("A strategy has no network to train or to export. Use a trained policy.")
    if not config.loss:
        raise UserError("This policy came from save_run. Train it further in its own script.")
    node = taught(config.loss, "demonstrations")
    if isinstance(terms := node.get("terms"), dict):
        node = node | {
            "terms": {
                name: instantiate(taught(term, "teacher"), f"loss.terms.{name}", AuxiliaryLoss)
                for name, term in terms.items()
                if teacher and isinstance(term, dict)
            }
        }
        if bare := [name for name, term in terms.items() if not isinstance(term, dict | None)]:
            key = f"loss.terms.{bare[0]}"
            raise UserError(f"{key} names no class. Write +{key}._target_=")
    if isinstance(module := find_target(node, "loss"), type) and issubclass(module, LossModule):
        with config_prefix("loss"):
            return from_torchrl(module, **built_options(node, "loss", module))
    return instantiate(node, "loss", Algorithm)


def make_encoder(config: Config) -> EncoderFactory:
    def encoder(specs: Specs) -> Encoder:
        return instantiate(config.policy, "policy", Encoder, specs)

    return encoder


def run_label(config: Config) -> str:
    """Name a run after its loss and network, such as "ppo_mlp"."""
    network = find_class(config.policy, "policy", Encoder).__name__.lower()
    return f"{make_algorithm(config).name}_{network}"


def make_device(name: str) -> torch.device:
    kind, _, index = name.partition(":")
    if name != "cpu" and not (kind == "cuda" and (index or "0").isdigit()):
        raise UserError(f"device={name} is not supported. Use cpu, cuda or cuda:N.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise UserError(f"device={name} was asked for, but torch sees no such GPU. Use device=cpu.")
    return torch.device(name)


def is_strategy_name(name: str) -> bool:
    """Whether `name` is a shipped strategy's, or an import path such as "mine.rule"."""
    parts = name.split(".")
    is_path = len(parts) > 1 and all(map(str.isidentifier, parts)) and not _is_table(name)
    return name in SHIPPED or (is_path and not Path(name).exists())


def _is_table(name: str) -> bool:
    return name.endswith((".csv", ".gz", ".zip", ".parquet", ".xlsx", ".tsv", ".txt"))


def strategy_node(name: str) -> Node:
    if name not in SHIPPED:
        return {"_target_": name}
    node: Any = OmegaConf.to_container(OmegaConf.load(CONF / "strategy" / f"{name}.yaml"))
    return node


def blend_parts(node: Node) -> list[Node]:
    """Return the node of each of a blend's parts, which may be given by its name or its folder."""

    def part_node(part: Any) -> Node:
        if isinstance(part, dict) or is_strategy_name(name := str(part)):
            return part if isinstance(part, dict) else strategy_node(name)
        if not (folder := Path(name).expanduser()).is_dir():
            raise UserError(
                f"strategy.parts has {name!r}, but should name a strategy, a function such as "
                f"mine.rule, or a run folder. {suggest(name, SHIPPED)}"
            )
        return {"_target_": "trl_trading.tasks.RunStrategy", "run": str(folder.absolute())}

    return list(map(part_node, parts if isinstance(parts := node["parts"], list) else [parts]))


def make_strategy(
    node: Node, config: Config, key: str = "strategy", extra: Sequence[Transform] = ()
) -> Strategy:
    """Build the strategy of `node`. A `Forecast` gets the config's market features."""
    found = find_target(node, key)
    is_class = inspect.isclass(found)
    is_marked = is_class and issubclass(found, Strategy)
    is_plain = inspect.isfunction(found) or (is_class and hasattr(found, "weights"))
    # A stored config must not call just anything.
    if not (is_marked or (is_plain and is_local(found))):
        raise UserError(
            f"{key} names {node['_target_']}, which is not a strategy. Name a function or a class "
            "in your own file. From an installed package, name a function with @strategy or a "
            "subclass of Strategy."
        )
    with config_prefix(key):
        if is_class and issubclass(found, Blend) and node.get("parts"):
            parts = [
                make_strategy(part, config, f"{key}.parts", extra) for part in blend_parts(node)
            ]
            return as_strategy(found, **node_options(node) | {"parts": parts})
        options = built_options(node, key, found)
        if (
            is_class
            and issubclass(found, Forecast)
            and "features" in inspect.signature(found).parameters
        ):
            pipeline = make_transforms(config, extra)
            options["features"] = [each for each in pipeline if isinstance(each, MarketFeature)]
        return as_strategy(found, **options)


def strategy_label(node: Node) -> str:
    """Return the last part of `strategy_name`, in lower case, as the name of a folder."""
    return strategy_name(node).rpartition(".")[2].lower()


def strategy_name(node: Node) -> str:
    """Name `node` by the option that it comes from, a forecast's model, or its import path."""
    target, *parts = kinds = _kinds(node)
    if own := [name for name in SHIPPED if _kinds(strategy_node(name)) == kinds]:
        return own[0]
    is_forecast = target == strategy_node("ridge")["_target_"] and any(parts)
    return parts[0].rpartition(".")[2] if is_forecast else target


def _kinds(node: Node) -> list[Any]:
    return [node["_target_"], *(v.get("_target_") for v in node.values() if isinstance(v, dict))]
