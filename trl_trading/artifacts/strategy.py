"""A strategy in a policy folder. It is fitted again on loading, so that no pickle is needed."""

import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torchrl.envs import Transform

from trl_trading import storage
from trl_trading.artifacts.code import code_digests, config_parts, named_parts, refuse_edits
from trl_trading.artifacts.policy import WEIGHTS, SavedPolicy
from trl_trading.config.strategies import make_strategy
from trl_trading.data import Bars
from trl_trading.process import isolated
from trl_trading.strategies import Strategy

log = logging.getLogger(__name__)
_TRAINING = "training.safetensors"
_CHECKED_ROWS = 20


def fit_strategy(strategy: Strategy, bars: Bars, seed: int) -> Strategy:
    with isolated(seed):
        return strategy.fitted(bars)


def write_strategy(saved: SavedPolicy, fitted: Strategy, training: Bars) -> SavedPolicy:
    """Write the policy folder atomically, with the `training` bars if the strategy learns."""
    what = [saved.config.strategy, training.fingerprint() if fitted.learns else None]
    identity = hashlib.sha256(json.dumps(what, sort_keys=True).encode()).digest()
    tensors = {"identity": torch.tensor([*identity], dtype=torch.uint8)}
    with storage.staging(saved.folder.parent, [saved.folder.name]) as stage:
        (folder := stage / saved.folder.name).mkdir()
        if fitted.learns:
            tensors["newest"] = torch.tensor(_newest_weights(fitted, training))
            (folder / _TRAINING).write_bytes(_packed(training))
        (folder / WEIGHTS).write_bytes(storage.pack_tensors(tensors))
        (folder / "transforms.safetensors").write_bytes(storage.pack_tensors({}))
        replace(saved, code=code_digests(config_parts(saved.config))).write_description(folder)
    return SavedPolicy.open(saved.folder)


def load_strategy(saved: SavedPolicy, passed: Sequence[Transform] = ()) -> Strategy:
    """Build the strategy of a policy folder, and fit it as it was fitted then."""
    strategy = make_strategy(saved.config.strategy, saved.config, passed=passed)
    refuse_edits(saved.code, named_parts(saved.config.strategy))
    if not strategy.learns:
        return strategy
    training = _unpacked(saved.folder / _TRAINING)
    fitted = fit_strategy(strategy, training, saved.config.seed)
    with storage.reading(file := saved.folder / WEIGHTS):
        then = storage.unpack_tensors(file.read_bytes(), file)["newest"].numpy()
    if not np.allclose(_newest_weights(fitted, training), then, 1e-5, 1e-8, equal_nan=True):
        _warn_of_new_fit(strategy.name, saved.folder)
    return fitted


@lru_cache
def _warn_of_new_fit(name: str, folder: Path) -> None:
    log.warning(
        f"Fitted again, {name} gives other weights than when it was saved in {folder}. Seed its "
        "`fit`, or go back to the code and the libraries that it had."
    )


def _newest_weights(fitted: Strategy, bars: Bars) -> np.ndarray:
    return fitted.allocation(bars).latest[-_CHECKED_ROWS:].copy()


def _packed(bars: Bars) -> bytes:
    about = {name: getattr(bars, name) for name in ("assets", "stamp", "seed", "zone", "calendars")}
    about["info"] = bars.info.to_dict("list")
    tensors = {f"field/{name}": torch.tensor(bars.array(name)).contiguous() for name in bars.fields}
    tensors["about"] = torch.tensor([*json.dumps(about, default=str).encode()], dtype=torch.uint8)
    return storage.pack_tensors(tensors | {"times": torch.tensor(bars.times.to_numpy().view("i8"))})


def _unpacked(file: Path) -> Bars:
    with storage.reading(file):
        arrays = {k: v.numpy() for k, v in storage.unpack_tensors(file.read_bytes(), file).items()}
        about = json.loads(arrays.pop("about").tobytes())
        times = pd.DatetimeIndex(arrays.pop("times").view("M8[us]"))
        fields = {name.removeprefix("field/"): values for name, values in arrays.items()}
        info = pd.DataFrame(about.pop("info"), about["assets"])
        return Bars(times, fields=fields, info=info, **about)
