"""A paper account: taking it over the bars that are new, and what that adds to its records."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trl_trading.data import Bars
from trl_trading.envs import TradingEnv
from trl_trading.envs.journal import Track
from trl_trading.live import store
from trl_trading.live.desk import Desk
from trl_trading.live.revisions import Revisions, find_revisions

log = logging.getLogger(__name__)
_BARS_BEFORE = 20  # recorded from before the start, to tell a split from a correction


class Update:
    """Making one trades to the newest bar, and writes nothing.

    Args:
        desk: at the account's last decision, or at the first bar of a new account.
        seen: its table of bars.
    """

    def __init__(self, desk: Desk, head: store.Head | None, seen: pd.DataFrame | None) -> None:
        self.desk, self.head, self.bars = desk, head, desk.base.bars
        self.revisions = Revisions(pd.Series(1.0, list(self.bars.assets)), pd.DataFrame())
        self._decisions = []
        if head is None or seen is None:
            desk.begin()
            self._decisions.append(desk.orders())
        else:
            self.revisions = find_revisions(seen, self.bars)
            desk.restore(head.snapshot, self.revisions.ratios.to_numpy())
        self._seen_from = None if seen is None else seen["time"].min()
        self.snapshot = desk.snapshot()
        for _ in desk.advance():
            self._decisions.append(desk.orders())
            self.snapshot = desk.snapshot()
        assert desk.base.journal is not None
        self.track, self._positions = desk.base.journal.track(), desk.base.journal.positions()

    @property
    def new_bars(self) -> int:
        """For a new account, those after its first."""
        last = self.bars.times[self.track.rows.start] if self.head is None else self.head.last
        return int((self.bars.times > last).sum())

    @property
    def rescaled(self) -> pd.Series:
        return self.revisions.ratios[self.revisions.ratios != 1]

    def warn(self) -> None:
        for asset, ratio in self.rescaled.items():
            log.warning(
                f"The history of {asset} was re-adjusted by a factor of {ratio:.6g}, as after a "
                "split or a dividend. Its position is rescaled to keep its value."
            )
        if len(changed := self.revisions.changed):
            time, asset = changed.iloc[0]
            log.warning(
                f"Past bars have changed since the account saw them: {len(changed):,}, from "
                f"{asset} at {str(time).removesuffix(' 00:00:00')}. Its past fills stand."
            )

    def save(self, path: Path, terms: dict[str, Any], steps_before: int) -> None:
        """Raises `store.Overtaken` if the account is no longer the one that was read."""
        head, bars, track = self.head, self.bars, self.track
        if head and not (self.new_bars or len(self.rescaled) or len(self.revisions.changed)):
            return
        times = bars.times[track.rows]
        since = self._seen_from or bars.times[max(track.rows.start - _BARS_BEFORE, 0)]
        if head is not None and self.revisions.changed.empty:
            since = head.last
        since = max(since, bars.times[0])
        seen = bars.to_frame()
        equity = pd.DataFrame({"time": times, "equity": track.equity, "gross": track.gross})
        row, column = np.nonzero(self._positions)
        held = {"time": times[row], "asset": np.array(bars.assets)[column]}
        positions = pd.DataFrame(held).assign(quantity=self._positions[row, column])
        decisions = pd.concat([self.desk.orders()[:0], *self._decisions])
        fills = track.orders.assign(step=track.orders["step"] + steps_before)
        rows = {
            "bars": (seen[seen["time"] >= since], f"time >= '{since}'"),
            # Between two decisions, the bars since the first are traded again.
            "equity": (equity, f"time >= '{times[0]}'"),
            "positions": (positions, f"time >= '{times[0]}'"),
            "fills": (fills, f"step >= {steps_before}"),
            "decisions": (decisions.assign(time=pd.to_datetime(decisions["decided_at"])), "0"),
            "adjustments": (
                self.rescaled.rename_axis("asset").reset_index(name="ratio").assign(time=times[-1]),
                "0",
            ),
        }
        revision = (head.revision if head else 0) + 1
        store.write(
            path, store.Head(revision, terms, times[-1], self.snapshot), self.rescaled, rows
        )


def recorded(tables: dict[str, pd.DataFrame], env: TradingEnv) -> tuple[Track, np.ndarray]:
    """An account's whole life on the clock of `env`, and its `[bar, asset]` positions."""
    bars: Bars = env.bars
    equity = tables["equity"].set_index("time")
    rows = slice(*bars.times.slice_locs(equity.index[0], equity.index[-1]))
    times, fills = bars.times[rows], tables["fills"]
    held = tables["positions"].pivot(index="time", columns="asset", values="quantity")
    held = held.reindex(equity.index, columns=list(bars.assets)).fillna(0.0)
    # The vendor may have added or dropped bars since.
    steps = np.searchsorted(times, equity.index[fills["step"].to_numpy(int)], "right") - 1
    fills = fills.assign(step=steps.clip(0, len(times) - 2))
    equity, held = (each.reindex(times, method="ffill") for each in (equity, held))
    track = Track(rows, equity["equity"].to_numpy(), equity["gross"].to_numpy(), fills)
    return track, held.to_numpy()
