"""The immutable panel of prices."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from trl_trading.data import clock
from trl_trading.errors import UserError
from trl_trading.options import suggest

PRICES = ("open", "high", "low", "close")
ADJUSTMENT = "adjustment"


class Bars:
    """A panel `[time, asset, field]`. Make one with `load_bars`.

    `bars["close"]` is a DataFrame with a row per time and a column per asset. It is NaN where
    an asset has no price: nothing is filled in, forwards or backwards.

    Attributes:
        times: increasing and without a time zone; UTC where the source gave intraday offsets.
        assets: the names of the columns.
        stamp: whether `times` mark each bar's "start" or its "end".
    """

    def __init__(
        self,
        times: pd.DatetimeIndex,
        assets: Sequence[str],
        fields: Mapping[str, np.ndarray],
        stamp: str = "start",
    ) -> None:
        self.times = times.as_unit("us").rename("time")
        self.assets = tuple(assets)
        self.stamp = stamp
        self._shared: dict[str, Any] = {}
        self._adopt(fields)

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(self._fields)

    def __len__(self) -> int:
        return len(self.times)

    def __contains__(self, field: str) -> bool:
        return field in self._fields

    def __getitem__(self, field: str) -> pd.DataFrame:
        return pd.DataFrame(self.array(field), self.times, list(self.assets))

    def __repr__(self) -> str:
        span = f"{self.label(0)} to {self.label(-1)}"
        return f"Bars({len(self)} bars, {len(self.assets)} assets, {span})"

    def __deepcopy__(self, memo: dict) -> "Bars":
        return self

    def share_memory(self) -> None:
        """Move the values to where processes started by `torch.multiprocessing` can share them."""
        import torch

        if not self._shared:
            self._shared = {k: torch.tensor(v).share_memory_() for k, v in self._fields.items()}
            self._adopt({name: tensor.numpy() for name, tensor in self._shared.items()})

    def __reduce__(self) -> tuple[Any, ...]:
        return Bars, (self.times, self.assets, self._shared or self._fields, self.stamp)

    def _adopt(self, fields: Mapping[str, np.ndarray]) -> None:
        self._fields = {name: np.asarray(v).astype(float, copy=False) for name, v in fields.items()}
        for values in self._fields.values():
            values.flags.writeable = False

    def array(self, field: str) -> np.ndarray:
        """One field as a read-only `[time, asset]` array."""
        if field not in self._fields:
            hint = suggest(field, self.fields)
            if field in (*PRICES, "volume"):
                hint = f"If the file calls it something else, set data.columns.{field}=NAME."
            raise UserError(f"The data has no numeric column {field!r}. {hint}")
        return self._fields[field]

    @cached_property
    def priced(self) -> np.ndarray:
        """`[time, asset]`, True where the asset has a price."""
        priced = ~np.isnan(self._fields["close"])
        priced.flags.writeable = False
        return priced

    @cached_property
    def bar_size(self) -> pd.Timedelta:
        return clock.bar_size(self.times)

    @cached_property
    def bars_per_year(self) -> float:
        return clock.bars_per_year(self.times)

    @cached_property
    def closed_at(self) -> pd.DatetimeIndex:
        """When each bar closes, and so becomes known."""
        return clock.closing(self.times, self.bar_size, self.stamp)

    def label(self, row: int) -> str:
        """The time of a row as text, without the clock for daily bars."""
        time = self.times[row]
        return str(time.date() if clock.are_dates(self.times) else time)

    def with_fields(self, fields: Mapping[str, np.ndarray]) -> "Bars":
        """The same panel with some fields replaced or added."""
        return Bars(self.times, self.assets, {**self._fields, **fields}, self.stamp)

    def with_assets(self, assets: Sequence[str]) -> "Bars":
        """The panel with exactly these assets, in this order. Unknown ones have no prices."""
        fields = {
            name: self[name].reindex(columns=list(assets)).to_numpy() for name in self._fields
        }
        return Bars(self.times, assets, fields, self.stamp)

    def head(self, rows: int) -> "Bars":
        """The first `rows` bars."""
        fields = {name: values[:rows] for name, values in self._fields.items()}
        return Bars(self.times[:rows], self.assets, fields, self.stamp)

    def to_frame(self) -> pd.DataFrame:
        """A long table with a row per priced bar: `time`, `asset`, then the fields."""
        row, column = np.nonzero(self.priced)
        fields = {name: values[row, column] for name, values in self._fields.items()}
        assets = pd.Index(self.assets)[column]
        return pd.DataFrame({"time": self.times[row], "asset": assets, **fields})

    def fingerprint(self) -> str:
        """A hash of the times, the names and every value."""
        digest = hashlib.sha256(repr((self.assets, sorted(self._fields))).encode())
        digest.update(self.times.to_numpy().tobytes())
        for name in sorted(self._fields):
            # NaN has many bit patterns.
            digest.update(np.nan_to_num(self._fields[name], nan=-np.inf).tobytes())
        return digest.hexdigest()
