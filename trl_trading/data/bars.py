"""The immutable panel of prices."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from trl_trading.data import clock
from trl_trading.errors import UserError
from trl_trading.utils.options import check_zone, suggest

PRICES = ("open", "high", "low", "close")
ADJUSTMENT = "adjustment"
# Suffix of the field that holds a joined series without its lag. No feature can read it.
UNLAGGED = " (unlagged)"
YEARLY = " a year"  # precedes UNLAGGED in a field of payments spread into yearly rates
MEMBER = "universe_member"  # the field that is 1 where an asset is in the universe, and 0 elsewhere
CURRENCY = "currency"  # the column of `info` that the assets have if their currencies differ
# The factor of the listed splits that the vendor has adjusted every price for. It tells the future.
VENDOR_SPLITS = "split adjustment" + UNLAGGED
FX = "rate_from_fx"  # the field of `data.fx`: one unit of an asset's currency, in the account's
# The rate that bars have been converted at, and what that adds to the adjustment of futures.
APPLIED_FX, NOTIONAL_FX = "applied rate" + UNLAGGED, "notional rate" + UNLAGGED
EMPTY_ROWS = "times without prices"  # in the `attrs` of a stored frame
_ABOUT: tuple[str, ...] = ("stamp", "seed", "warnings", "zone", "calendars", "info", "market_zone")
_ABOUT += ("unscreened", "repairs", "overdue", "currency")


class Bars:
    """A panel `[time, asset, field]`. Make one with `load_bars`.

    `bars["close"]` is a DataFrame with a row per time and a column per asset. It is NaN where
    an asset has no price: nothing is filled in, forwards or backwards.

    Attributes:
        times: increasing and without a time zone; UTC where the source gave intraday offsets.
        assets: the names of the columns.
        stamp: whether `times` mark each bar's "start" or its "end".
        seed: the seed of a synthetic market; None for any other.
        warnings: doubts about the data, which every result on it repeats.
        zone: the time zone that `times` are in, if they are not dates and it is known.
        calendars: the name of each asset's exchange calendar, where one was given.
        info: a row for each asset, with such columns as its sector or its costs.
        market_zone: the time zone of the market's own clock, if it was given.
        unscreened: the assets whose suspect bars count as real, by `drop_suspects=False`.
        repairs: a sentence for each kind of bar that the loader made a gap.
        overdue: for each field from a file of its own, the first bar that it is late for, if any.
        currency: that of all the prices, if a column of theirs gives the same one throughout.
    """

    def __init__(
        self,
        times: pd.DatetimeIndex,
        assets: Sequence[str],
        fields: Mapping[str, np.ndarray],
        stamp: str = "start",
        seed: int | None = None,
        warnings: Sequence[str] = (),
        zone: str | None = None,
        calendars: Mapping[str, str | None] | None = None,
        info: pd.DataFrame | None = None,
        market_zone: str | None = None,
        unscreened: Sequence[str] = (),
        repairs: Sequence[str] = (),
        overdue: Mapping[str, pd.Timestamp | None] | None = None,
        currency: str | None = None,
    ) -> None:
        self.times = times.as_unit("us").rename("time")
        self.assets = tuple(assets)
        self.stamp, self.seed, self.warnings = stamp, seed, tuple(warnings)
        self.zone, self.market_zone, self.calendars = zone, market_zone, dict(calendars or {})
        self.unscreened, self.repairs = tuple(unscreened), tuple(repairs)
        self.overdue, self.currency = dict(overdue or {}), currency
        self.info = (pd.DataFrame() if info is None else info).reindex(list(self.assets))
        self._shared: dict[str, Any] = {}
        self._adopt(fields)

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(name for name in self._fields if not name.endswith(UNLAGGED))

    def __len__(self) -> int:
        return len(self.times)

    def __contains__(self, field: str) -> bool:
        return field in self.fields

    def __getitem__(self, field: str) -> pd.DataFrame:
        return pd.DataFrame(self.array(field), self.times, list(self.assets))

    def __repr__(self) -> str:
        span = f"{self.label(0)} to {self.label(-1)}"
        return f"Bars({len(self)} bars, {len(self.assets)} assets, {span})"

    def __deepcopy__(self, memo: dict) -> "Bars":
        return self

    def share_memory(self) -> None:
        """Move the values to shared memory, for processes started by `torch.multiprocessing`."""
        import torch

        if not self._shared:
            self._shared = {k: torch.tensor(v).share_memory_() for k, v in self._fields.items()}
            self._adopt({name: tensor.numpy() for name, tensor in self._shared.items()})

    def __reduce__(self) -> tuple[Any, ...]:
        fields = self._shared or self._fields
        return Bars, (self.times, self.assets, fields, *(getattr(self, name) for name in _ABOUT))

    def _adopt(self, fields: Mapping[str, np.ndarray]) -> None:
        self._fields = {name: np.asarray(v).astype(float, copy=False) for name, v in fields.items()}
        for values in self._fields.values():
            values.flags.writeable = False

    def array(self, field: str) -> np.ndarray:
        """Return one field as a read-only `[time, asset]` array."""
        if field not in self:
            hint = suggest(field, self.fields)
            if field in (*PRICES, "volume"):
                hint = f"If the file calls it something else, set data.columns.{field}=NAME."
            raise UserError(f"The data has no numeric column {field!r}. {hint}")
        return self._fields[field]

    def unlagged(self, field: str) -> np.ndarray | None:
        """Return a joined series' mean during each bar, for accruing costs; else None."""
        return self._fields.get(field + UNLAGGED)

    @cached_property
    def priced(self) -> np.ndarray:
        """`[time, asset]`, True where the asset has a price."""
        priced = ~np.isnan(self._fields["close"])
        priced.flags.writeable = False
        return priced

    @cached_property
    def adjustment(self) -> np.ndarray | None:
        """`[time, asset]`, the adjusted price over the traded price, without NaN.

        None if the prices are the traded ones throughout.
        """
        factor = self._product(ADJUSTMENT, VENDOR_SPLITS, NOTIONAL_FX)
        return None if factor is None or (factor == 1).all() else factor

    @cached_property
    def exchange_rate(self) -> np.ndarray | None:
        """`[time, asset]`, the rate at which the prices were converted; None if they were not."""
        return self._product(APPLIED_FX)

    def quoted(self, prices: Any, cells: Any) -> Any:
        """Turn prices of real shares at this `[time, asset]` index into their own currencies."""
        return prices if self.exchange_rate is None else prices / self.exchange_rate[cells]

    def _product(self, *names: str) -> np.ndarray | None:
        if not (parts := [self._fields[name] for name in names if name in self._fields]):
            return None
        tables = [pd.DataFrame(part).where(self.priced).ffill().bfill() for part in parts]
        product = np.prod([table.fillna(1.0) for table in tables], axis=0)
        product.flags.writeable = False
        return product

    @cached_property
    def members(self) -> np.ndarray:
        """`[time, asset]`, True where the asset is in the universe. Without one, all always are."""
        if MEMBER not in self:
            return np.broadcast_to(True, self.priced.shape)
        return self[MEMBER].ffill().to_numpy() > 0

    @cached_property
    def investable(self) -> np.ndarray:
        """`[time, asset]`, True where the asset has had a price, and is in the universe."""
        return np.maximum.accumulate(self.priced) & self.members

    @cached_property
    def bar_size(self) -> pd.Timedelta:
        return clock.bar_size(self.times)

    @cached_property
    def bars_per_year(self) -> float:
        return clock.bars_per_year(self.times)

    @cached_property
    def closed_at(self) -> pd.DatetimeIndex:
        """When each bar closes, and so becomes known."""
        return clock.close_times(self.times, self.bar_size, self.stamp)

    def label(self, row: int) -> str:
        """Format the time of a row, as a date alone for daily bars."""
        time = self.times[row]
        return str(time.date() if clock.are_dates(self.times) else time)

    def bars_per_year_in(self, rows: slice) -> float:
        """Estimate `bars_per_year` from `rows`, adding nearby bars if they are too few.

        Too few is under 30 bars or under four weeks.
        """
        times, month = self.times[rows], 28 * clock.DAY
        if len(times) < 30 or times[-1] - times[0] < month:
            around = (times[0] - month, times[-1] + month) if len(times) else (None, None)
            times = self.times[self.times.slice_indexer(*around)]
        return clock.bars_per_year(times) if len(times) >= 30 else self.bars_per_year

    def local(self, times: pd.DatetimeIndex, zone: str | None) -> pd.DatetimeIndex:
        """Convert `times` from the bars' zone to `zone`, if both zones are known."""
        if zone is not None:
            check_zone(zone)
        if zone is None or self.zone in (None, zone):
            return times
        return (
            clock.in_utc(times, str(self.zone))
            .tz_localize("UTC")
            .tz_convert(zone)
            .tz_localize(None)
        )

    def close_label(self, row: int) -> str:
        """Format when a row closes: its date, or the end time of an intraday bar."""
        return self.label(row) if clock.are_dates(self.times) else str(self.closed_at[row])

    def replace(self, **changes: Any) -> "Bars":
        """Return a copy with the given constructor arguments changed."""
        kept = {name: getattr(self, name) for name in ("times", "assets", *_ABOUT)}
        kept["fields"] = self._fields
        return Bars(**kept | changes)

    def with_fields(self, fields: Mapping[str, np.ndarray]) -> "Bars":
        """Return a copy with some fields replaced or added."""
        return self.replace(fields={**self._fields, **fields})

    def with_assets(self, assets: Sequence[str]) -> "Bars":
        """Reindex to exactly these assets, in this order. Unknown assets have no prices."""
        return self.replace(assets=assets, fields=self._reindexed(self.times, assets))

    def with_times(self, times: pd.Index) -> "Bars":
        """Reindex to exactly these times. New rows have no prices."""
        times = pd.DatetimeIndex(times)
        return self.replace(times=times, fields=self._reindexed(times, self.assets))

    def head(self, rows: int) -> "Bars":
        """Return the first `rows` bars."""
        fields = {name: values[:rows] for name, values in self._fields.items()}
        return self.replace(times=self.times[:rows], fields=fields)

    def to_frame(self) -> pd.DataFrame:
        """Return a long table with a row per priced bar: `time`, `asset`, then the fields."""
        return self._long(self.fields)

    def to_stored_frame(self) -> pd.DataFrame:
        """Return `to_frame` plus the unlagged series, so that it loads as the same panel."""
        table = self._long(tuple(self._fields))
        if self.zone == "UTC":
            table["time"] = table["time"].dt.tz_localize("UTC")
        empty = self.times[np.flatnonzero(~self.priced.any(1))]
        table.attrs[EMPTY_ROWS] = " ".join(time.isoformat() for time in empty)
        return table

    def _long(self, names: Sequence[str]) -> pd.DataFrame:
        row, column = np.nonzero(self.priced)
        fields = {name: self._fields[name][row, column] for name in names}
        assets = pd.Index(self.assets)[column]
        return pd.DataFrame({"time": self.times[row], "asset": assets, **fields})

    def _reindexed(self, times: pd.DatetimeIndex, assets: Sequence[str]) -> dict[str, np.ndarray]:
        own = (self.times, list(self.assets))
        return {
            name: pd.DataFrame(values, *own).reindex(times, columns=list(assets)).to_numpy()
            for name, values in self._fields.items()
        }

    def fingerprint(self) -> str:
        """Hash the times, the names and every value."""
        digest = hashlib.sha256(repr((self.assets, sorted(self.fields))).encode())
        digest.update(self.times.to_numpy().tobytes())
        for name in sorted(self.fields):
            # NaN has many bit patterns.
            digest.update(np.nan_to_num(self._fields[name], nan=-np.inf).tobytes())
        if self.info.shape[1]:
            numbers = dict.fromkeys(self.info.select_dtypes("number"), float)
            digest.update(self.info.astype(numbers).to_csv(index=False).encode())
        return digest.hexdigest()


class DataSource(ABC):
    """Subclass this and write `load`. Its constructor gets the keys under `data`.

    Attributes:
        is_synthetic: whether its prices owe nothing to any real ones. A policy that is trained on
            them may then be tested on all of a file.
    """

    is_synthetic = False

    @abstractmethod
    def load(self) -> Bars:
        """Return the bars, the same each time. `load_bars` makes them from a DataFrame."""
