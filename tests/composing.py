"""A memory for Hydra, which spends a tenth of a second on the same defaults in every command.

It still composes each choice of groups, and applies each value, with its own code. Sweeps, `hydra`
keys, a user's config folder and every error take its whole path, as new processes do.
"""

import contextlib
import copy

import hydra
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from trl_trading.experiment.config import CONF

plain_compose = hydra.compose
_composed = {}


def compose(name, overrides=(), return_hydra_config=False):
    """`hydra.compose`, from a copy of the last config with the same primary and groups."""
    if not return_hydra_config and not any("hydra" in each for each in overrides):
        with contextlib.suppress(HydraException):
            parsed = OverridesParser.create().parse_overrides(list(overrides))
            if not any(each.is_sweep_override() for each in parsed):
                return _from_memory(name, parsed)
    return plain_compose(name, overrides, return_hydra_config)


def _from_memory(name, overrides):
    loader = GlobalHydra.instance().config_loader()
    groups = tuple(each.input_line for each in overrides if (CONF / each.key_or_group).is_dir())
    stored = ConfigStore.instance().repo.get(f"{name}.yaml")
    key = (str(loader.get_search_path()), name, str(stored and stored.node), groups)
    if key not in _composed:
        _composed[key] = plain_compose(name, list(groups))
    config = copy.deepcopy(_composed[key])
    values = [each for each in overrides if each.input_line not in groups]
    ConfigLoaderImpl._apply_overrides_to_config(values, config)
    return config
