"""An experiment: a run's inputs, built once and handed on whole."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torchrl.envs import Transform

from trl_trading.data import Bars
from trl_trading.envs.schemes import Weights
from trl_trading.envs.transformed import untrained_clones
from trl_trading.errors import UserError
from trl_trading.experiment.build import (
    env_classes,
    is_strategy_name,
    make_device,
    make_strategy,
    make_transforms,
    named_transforms,
    strategy_node,
)
from trl_trading.experiment.code import named_parts, refuse_edits
from trl_trading.experiment.compose import compose_node
from trl_trading.experiment.config import (
    WALKFORWARD_KEYS,
    Config,
    Node,
    flattened,
    literal,
    resolved,
)
from trl_trading.experiment.data import make_bars
from trl_trading.experiment.overrides import CONFIG_DIR, key_of, value_of
from trl_trading.experiment.policy_folder import SavedPolicy
from trl_trading.experiment.run_folder import Run, read_config, saved_config, with_absolute_paths
from trl_trading.strategies import Strategy
from trl_trading.transforms import Overlay
from trl_trading.utils.parts import is_builtin
from trl_trading.utils.process import isolated

PathLike = str | os.PathLike[str]
Source = Mapping[Any, Any] | Config | PathLike | None
Kinds = tuple[type[Transform], ...]
Data = Bars | pd.DataFrame | None


class Experiment:
    """A resolved config, its bars, and the objects that were passed in Python.

    Attributes:
        given_bars: data that was passed in place of the config's.
        transforms: passed to follow the config's. Training uses these very objects.
        untrained: copies of those, which training leaves alone.
        given_strategy: passed in place of the config's.
        run: the folder of the saved run that the config comes from, if any.
    """

    def __init__(
        self,
        config: Config,
        bars: Data = None,
        transforms: Sequence[Transform] = (),
        strategy: Strategy | None = None,
        run: Path | None = None,
    ) -> None:
        self.config, self.given_bars, self.given_strategy, self.run = config, bars, strategy, run
        self.transforms, self.untrained = tuple(transforms), untrained_clones(transforms)

    @classmethod
    def compose(
        cls,
        cfg: Source,
        overrides: Sequence[str] = (),
        bars: Data = None,
        transforms: Sequence[Transform] = (),
    ) -> "Experiment":
        """Apply overrides to a config, to the one in a file or a run folder, or to the defaults."""
        return cls(Config.of(literal(compose_node(source_node(cfg), overrides))), bars, transforms)

    @classmethod
    def open(
        cls,
        run: PathLike,
        overrides: Sequence[str] = (),
        bars: Data = None,
        transforms: Sequence[Transform] | None = None,
        upgrade: Callable[[Config], Config] = lambda config: config,
    ) -> "Experiment":
        """Apply overrides to a saved run's config.

        Args:
            transforms: by default those that a `Run` has.
            upgrade: changes the saved config first.
        """
        if not (folder := Path(run).expanduser()).exists():
            raise UserError(f"There is no trained policy at {os.fspath(run)}. Check the path.")
        saved = saved_config(folder)
        saved_data, overrides = _with_source(saved.data, overrides)
        saved = replace(saved, data=saved_data)
        node = compose_node(vars(upgrade(saved)), _without_own_preset(saved, overrides))
        if transforms is None:
            transforms = run.transforms if isinstance(run, Run) else ()
        return cls(Config.of(literal(node)), bars, transforms, run=folder)

    @classmethod
    def of(
        cls,
        source: Source,
        overrides: Sequence[str] = (),
        bars: Data = None,
        transforms: Sequence[Transform] = (),
    ) -> "Experiment":
        """Open a saved run, or compose a config. `transforms` follow any that a `Run` has."""
        if not isinstance(source, str | os.PathLike):
            return cls.compose(source, overrides, bars, transforms)
        own = source.transforms if isinstance(source, Run) else ()
        return cls.open(source, overrides, bars, (*own, *transforms))

    def replace(self, **attributes: Any) -> "Experiment":
        """Return a copy with other attributes. It keeps the bars that are loaded."""
        other = copy.copy(self)
        vars(other).update(attributes)
        return other

    def configured(self, **keys: Any) -> "Experiment":
        """Return a copy with other top-level keys, which must not change the bars."""
        return self.replace(config=replace(self.config, **keys))

    @cached_property
    def bars(self) -> Bars:
        return make_bars(self.config, self.given_bars)

    @cached_property
    def saved(self) -> SavedPolicy:
        """The policy folder of `run`."""
        return SavedPolicy.open(str(self.run))

    def on_unseen_market(self) -> "Experiment":
        """If the run was trained on made-up bars, and these are others, let it test on them all."""
        saved = self.saved
        if saved.market.get("seed") is None or self.bars.seed is not None or not saved.config.data:
            return self
        own = make_bars(saved.config)["close"].reindex(self.bars.times).to_numpy()
        if np.isin(own.round(6), self.bars.array("close").round(6)).mean() > 0.2:  # saved as a file
            return self
        first = self.bars.label(0)
        market = saved.market | {
            "is_fitted": False,
            "start": first,
            "valid_start": first,
            "test_start": first,
        }
        return self.replace(saved=replace(saved, market=market))

    @property
    def extra_transforms(self) -> list[str]:
        """The classes of the passed transforms, by which a run recognises them."""
        return [type(transform).__name__ for transform in self.transforms]

    def isolated(self) -> AbstractContextManager[None]:
        """Set the config's seed and threads within the context."""
        return isolated(self.config.seed, self.config.threads, make_device(self.config.device))

    def named_transforms(self) -> dict[str, Transform]:
        """Build the transforms by key, with new copies of those that were passed."""
        return named_transforms(self.config, untrained_clones(self.untrained))

    def acting_transforms(self, originals: bool = False) -> list[Transform]:
        """Build the transforms that the agent acts through. Only overlays act on a strategy."""
        passed = self.transforms if originals else untrained_clones(self.untrained)
        built = make_transforms(self.config, passed)
        return [each for each in built if not self.config.strategy or isinstance(each, Overlay)]

    def restored_transforms(self, changeable: Kinds = (Overlay,)) -> list[Transform]:
        """Build the transforms with the statistics that are `saved`.

        Args:
            changeable: the kinds that may differ from the saved config's.
        """
        saved, config = self.saved, self.config
        if self.extra_transforms[: len(saved.extra_transforms)] != saved.extra_transforms:
            raise UserError(
                f"This run was trained with {', '.join(saved.extra_transforms)} passed in Python. "
                "Pass the same again as transforms=[...], or train with "
                "+transforms.NAME._target_=... instead."
            )
        for key, transform in (named_transforms(saved.config) | named_transforms(config)).items():
            nodes = [
                (c.transforms or {}).get(key.partition(".")[2]) for c in (saved.config, config)
            ]
            if nodes[0] != nodes[1] and not isinstance(transform, changeable):
                raise UserError(
                    f"{key} cannot change for a trained policy: the change would alter its "
                    "observations, or have no effect. Change an overlay instead, or train a new "
                    "policy."
                )
        refuse_edits(saved.code, named_parts(config.task, config.env, config.transforms))
        transforms = self.configured(strategy=saved.config.strategy).acting_transforms()
        saved.restore(transforms)
        return transforms

    def strategies(self) -> dict[str, Strategy]:
        """Build the strategy, and those among the baselines and the benchmarks, by key."""
        config, found = self.config, {}
        for key in "baselines", "benchmark":
            for name in filter(is_strategy_name, getattr(config, key) or ()):
                found[f"{key} {name}"] = self.make_strategy(strategy_node(name), key)
        if config.strategy:
            if not issubclass(env_classes(config.env)[1], Weights):
                raise UserError(
                    "A strategy gives weights, which this env does not take. Use env=weights."
                )
            found["strategy"] = self.given_strategy or self.make_strategy(config.strategy)
            if len(parts := found["strategy"].parts()) > 1 or parts[0] is not found["strategy"]:
                found |= {f"strategy.parts.{number}": part for number, part in enumerate(parts)}
        return found

    def make_strategy(self, node: Node, key: str = "strategy") -> Strategy:
        return make_strategy(node, self.config, key, self.untrained)

    def own_parts(self) -> list[Any]:
        """List the classes and functions from outside this package that the agent acts with."""
        config = self.config
        parts = [*named_parts(config.task, config.env, config.policy, config.transforms)]
        return [part for part in (*parts, *map(type, self.transforms)) if not is_builtin(part)]


def source_node(cfg: Source) -> Node | None:
    """Resolve a config, less any keys of the user's own application, or read one from a path."""
    if cfg is None or isinstance(cfg, Config):
        return None if cfg is None else dict(vars(cfg))
    if isinstance(cfg, str | os.PathLike):
        return read_config(Path(cfg).expanduser())
    return resolved(cfg, {*(each.name for each in fields(Config)), *WALKFORWARD_KEYS})


def _with_source(data: Node, overrides: Sequence[str]) -> tuple[Node, list[str]]:
    """Give a saved run another source of bars: that of `data=`, or a file for `data.path=`."""
    has_path = data.get("_target_", "").endswith(".data.Files") or data.get("path")
    wants_file = not has_path and value_of(overrides, "data.path")
    if not data or not (option := value_of(overrides, "data") or (wants_file and "file")):
        return data, list(overrides)
    folders = [word for word in overrides if key_of(word) == CONFIG_DIR]
    new = compose_node(None, [f"data={option}", *folders])["data"]
    is_same = new["_target_"] == data["_target_"] and "path" in data
    kept = data if is_same else {name: data[name] for name in ("features", "trusted")}
    return new | kept, [word for word in overrides if key_of(word) != "data"]


def _without_own_preset(saved: Config, overrides: Sequence[str]) -> list[str]:
    """Drop a preset that the run agrees with, so that one preset can serve every command."""
    if not (presets := [word for word in overrides if key_of(word) == "preset"]):
        return list(overrides)

    def settings(config: Config) -> Node:
        own = with_absolute_paths(config)
        return dict(flattened({name: vars(own)[name] for name in ("data", "env", "transforms")}))

    def composed(chosen: list[str]) -> Node:
        node = compose_node(None, [*chosen, *(w for w in overrides if key_of(w) == CONFIG_DIR)])
        return settings(Config(**{k: v for k, v in node.items() if k not in WALKFORWARD_KEYS}))

    own, usual = settings(saved), composed([])
    for key, value in composed(presets).items():
        if value not in (usual.get(key), own.get(key)) and key not in map(key_of, overrides):
            raise UserError(
                f"{presets[-1]} has {key}={value}, but the run has {own.get(key)}. Leave the "
                "preset out, and give any key that should change."
            )
    return [word for word in overrides if word not in presets]
