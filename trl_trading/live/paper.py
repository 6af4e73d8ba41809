"""A paper account: taking it over the bars that are new, and what that adds to its records."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trl_trading.data import Bars, clock
from trl_trading.envs import TradingEnv
from trl_trading.envs.blotter import ACCRUALS, TrackRecord
from trl_trading.errors import UserError
from trl_trading.live import store
from trl_trading.live.checks import logged
from trl_trading.live.orders import order_sheet
from trl_trading.live.reconcile import Adjustment, find_revisions, restate
from trl_trading.live.session import Snapshot, TradingSession

RESTATED = ("bars", "fills", "positions", "equity")
_BARS_BEFORE = 20  # recorded from before the start, to tell a split from a correction


class PaperUpdate:
    """Making one trades to the newest bar, and writes nothing.

    Args:
        session: at the account's last decision, or at the first bar of a new account.
        tables: those in `RESTATED`, as `store.read` gives them, and for a take-over `decisions`.
        takes_over: whether the session's policy is new to the account.
    """

    def __init__(
        self,
        session: TradingSession,
        head: store.AccountHeader | None,
        tables: dict[str, pd.DataFrame],
        takes_over: bool = False,
    ) -> None:
        self.takes_over = takes_over
        self.session, self.head, self.bars, self._tables = (
            session,
            head,
            session.base.bars,
            dict(tables),
        )
        self.adjustments: list[Adjustment] = []
        self.changed, self._decisions = pd.DataFrame(), []
        if head is None:
            session.begin()
            self._decisions.append(session.decision())
        else:
            self._restore(head)
        self.snapshot = session.snapshot()
        for is_last in session.advance():
            self._decisions.append(session.decision())
            if is_last:
                self.snapshot = session.snapshot()
        assert session.base.blotter is not None
        self.track, self._positions = session.base.blotter.track(), session.base.blotter.positions()

    @property
    def new_bars(self) -> int:
        """For a new account, those after its first."""
        last = self.bars.times[self.track.rows.start] if self.head is None else self.head.last
        return int((self.bars.times > last).sum())

    def warn(self) -> list[str]:
        found = []
        for asset, ratio, _ in self.adjustments:
            found.append(
                f"The history of {asset} was re-adjusted by a factor of {ratio:.6g}, as after a "
                "split or a dividend. Its position is rescaled to keep its value."
            )
        if len(self.changed):
            time, asset = self.changed.iloc[0]
            found.append(
                f"Past bars have changed since the account saw them: {len(self.changed):,}, from "
                f"{asset} at {clock.label(time)}. Its past fills stand."
            )
        return logged(found)

    def save(self, path: Path, terms: dict[str, Any]) -> None:
        """Raises `store.Overtaken` if the account is no longer the one that was read."""
        head, bars, track = self.head, self.bars, self.track
        if head and not (self.new_bars or self.adjustments or len(self.changed) or self.takes_over):
            return
        times = bars.times[track.rows]
        step = int((self._tables["equity"]["time"] < times[0]).sum()) if head else 0
        equity = pd.DataFrame({"time": times, "equity": track.equity, "gross": track.gross})
        earlier = np.zeros(len(ACCRUALS))
        if head:  # the first row is written again, and keeps what accrued up to it
            earlier = self._tables["equity"][list(ACCRUALS)].to_numpy()[step]
        equity[list(ACCRUALS)] = np.vstack([earlier, track.accruals])
        row, column = np.nonzero(self._positions)
        held = {"time": times[row], "asset": np.array(bars.assets)[column]}
        positions = pd.DataFrame(held).assign(quantity=self._positions[row, column])
        decisions = self.session.orders()[:0]
        if self._decisions:
            decisions = order_sheet(self.session.base, self._decisions)
        adjustments = pd.DataFrame(self.adjustments, columns=list(Adjustment._fields))
        rows = [(name, "1", self._tables[name]) for name in RESTATED if self.adjustments]
        rows += [
            ("bars", *self._seen()),
            # Between two decisions, the bars since the first are traded again.
            ("equity", f"time >= '{times[0]}'", equity),
            ("positions", f"time >= '{times[0]}'", positions),
            ("fills", f"step >= {step}", track.orders.assign(step=track.orders["step"] + step)),
            (
                "decisions",
                f"time >= '{times[-1]}'" if self.takes_over else "0",
                decisions.assign(time=pd.to_datetime(decisions["decided_at"])),
            ),
            ("adjustments", "0", adjustments.assign(time=times[-1])),
        ]
        revision = (head.revision if head else 0) + 1
        store.write(path, store.AccountHeader(revision, terms, times[-1], self.snapshot), rows)

    def _restore(self, head: store.AccountHeader) -> None:
        assets, seen, base = list(self.bars.assets), self._tables["bars"], self.session.base
        snapshot = head.snapshot.on_assets(head.metadata["assets"], assets)
        held = snapshot.tensors["state/position"][0].numpy() != 0
        if (unpriced := held & ~base.market.listed[int(base.state.bar)]).any():
            name = assets[unpriced.argmax()]
            raise UserError(f"The account holds {name}, for which the data has no price. Add it.")
        known = self.bars.with_assets(head.metadata["assets"]) if self.takes_over else self.bars
        self.adjustments, self.changed = find_revisions(seen, known)
        if len(assets) == 1 and len(self.changed) > max(len(seen) / 2, 3):
            raise UserError(
                f"Most of these bars differ from those of {assets[0]} that the account has seen, "
                "so they seem to be another asset's. Check data.path."
            )
        ratios, owed = np.ones(len(assets)), np.zeros(len(assets))
        for each in self.adjustments:
            index, units = assets.index(each.asset), restate(self._tables, each)
            if each.until > snapshot.time:
                ratios[index] = each.ratio
            else:
                owed[index] = units
        if self.takes_over:
            self.session.take_over(snapshot, ratios, owed, self._pending(snapshot))
            self._decisions.append(self.session.decision())
        else:
            self.session.restore(snapshot, ratios, owed)

    def _pending(self, snapshot: Snapshot) -> np.ndarray:
        """Return the `[asset]` units that the snapshot's recorded decision ordered."""
        table = self._tables["decisions"]
        table = table[table["time"] == snapshot.time].set_index("asset").reindex(self.bars.assets)
        equity, price, held = (
            snapshot.tensors[f"state/{name}"][0].numpy() for name in ("equity", "price", "position")
        )
        units = table["target_weight"].to_numpy() * equity / price - held
        return np.where(np.abs(units * price) > 1e-9 * abs(equity), units, 0.0)

    def _seen(self) -> tuple[str, pd.DataFrame]:
        """Which recorded bars to delete, and the bars to record."""
        now = self.bars.to_frame()
        if self.head is None:
            since = self.bars.times[max(self.track.rows.start - _BARS_BEFORE, 0)]
            return "0", now[now["time"] >= since]
        if self.changed.empty and not (self.adjustments or self.takes_over):
            return "0", now[now["time"] > self.head.last]
        old = self._tables["bars"]
        gone = (old["time"] < self.bars.times[0]) | ~old["asset"].isin(now["asset"].unique())
        return "1", pd.concat([old[gone], now[now["time"] >= old["time"].min()]])


def recorded_track(
    tables: dict[str, pd.DataFrame], env: TradingEnv
) -> tuple[TrackRecord, np.ndarray]:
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
    accruals = equity[list(ACCRUALS)]
    if not len(env.market.tables.accrual):  # format 1 did not record them
        accruals = accruals.fillna(0.0)
    accrued = accruals.cumsum(skipna=False)
    equity, held, accrued = (t.reindex(times, method="ffill") for t in (equity, held, accrued))
    net = (held.to_numpy() * env.market.tables.close[rows]).sum(1)
    books = (equity["equity"].to_numpy(), equity["gross"].to_numpy(), net)
    return TrackRecord(rows, *books, np.diff(accrued, axis=0), fills), held.to_numpy()
