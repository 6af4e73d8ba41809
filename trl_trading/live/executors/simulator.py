"""The executor of a paper account: the ledger fills each order on the bars after it."""

import numpy as np
import pandas as pd

from trl_trading.data import clock
from trl_trading.envs.blotter import ACCRUALS, TrackRecord
from trl_trading.errors import UserError
from trl_trading.evaluation.result import Result
from trl_trading.live import store
from trl_trading.live.session import Snapshot
from trl_trading.live.sizing import order_sheet
from trl_trading.live.splits import Adjustment, find_revisions, restate
from trl_trading.live.store import Rows
from trl_trading.live.track import recorded_track
from trl_trading.live.update import Executor, Tables, Update
from trl_trading.reporting.pages import account_report
from trl_trading.reporting.report import Report
from trl_trading.reporting.sections import orders_section

_RESTATED = ("bars", "fills", "positions", "equity")
_BARS_BEFORE = 20  # recorded from before the start, to tell a split from a correction


class Simulator(Executor):
    """Books fills, splits and dividends as a back-test does.

    Args:
        is_older: whether the account's first holdings are those of an account that began earlier.
    """

    tables = (*_RESTATED, "decisions")

    def __init__(self, stores: bool, is_older: bool = False) -> None:
        super().__init__(stores)
        self._is_older, self._changed = is_older, pd.DataFrame()
        self._adjustments: list[Adjustment] = []
        self._tables: Tables = {}

    def begin(self, update: Update) -> None:
        update.env.starts_new = not self._is_older
        update.session.begin()

    def resume(self, update: Update, snapshot: Snapshot) -> None:
        assert update.head is not None
        self._tables, assets = update.tables, list(update.bars.assets)
        update.require_prices(
            snapshot.tensors["state/position"][0].numpy(), int(update.env.state.bar)
        )
        seen, known = self._tables["bars"], update.bars.with_assets(update.head.metadata["assets"])
        self._adjustments, self._changed = find_revisions(seen, known)
        if len(assets) == 1 and len(self._changed) > max(len(seen) / 2, 3):
            raise UserError(
                f"Most of these bars differ from those of {assets[0]} that the account has seen, "
                "so they seem to be another asset's. Check data.path."
            )
        ratios, owed = np.ones(len(assets)), np.zeros(len(assets))
        for adjustment in self._adjustments:
            index, units = assets.index(adjustment.asset), restate(self._tables, adjustment)
            if adjustment.until > snapshot.time:
                ratios[index] = adjustment.ratio
            else:
                owed[index] = units
            self.warnings.append(
                f"The history of {adjustment.asset} was re-adjusted by a factor of "
                f"{adjustment.ratio:.6g}, as after a split or a dividend. Its position is rescaled "
                "to keep its value."
            )
        if len(self._changed):
            time, asset = self._changed.iloc[0]
            self.warnings.append(
                f"Past bars have changed since the account saw them: {len(self._changed):,}, from "
                f"{asset} at {clock.label(time)}. Its past fills stand."
            )
        if update.takes_over:
            update.session.take_over(snapshot, ratios, owed, self._pending(snapshot, assets))
        else:
            update.session.restore(snapshot, ratios, owed)

    def rows(self, update: Update) -> list[Rows]:
        is_revised = bool(self._adjustments) or len(self._changed) or update.takes_over
        if not (update.new_bars or is_revised):
            return []
        bars, blotter = update.bars, update.env.blotter
        assert blotter is not None
        track, units = blotter.track(), blotter.positions()
        times, step, earlier = bars.times[track.rows], 0, np.zeros(len(ACCRUALS))
        if update.head:  # the first row is written again, and keeps what accrued up to it
            step = int((self._tables["equity"]["time"] < times[0]).sum())
            earlier = self._tables["equity"][list(ACCRUALS)].to_numpy()[step]
        equity = pd.DataFrame({"time": times, "equity": track.equity, "gross": track.gross})
        equity[list(ACCRUALS)] = np.vstack([earlier, track.accruals])
        row, column = np.nonzero(units)
        held = {"time": times[row], "asset": np.array(bars.assets)[column]}
        decisions = order_sheet(update.env, update.decisions or [update.session.decision()])
        decisions = decisions.assign(time=pd.to_datetime(decisions["decided_at"]))
        adjustments = pd.DataFrame(self._adjustments, columns=list(Adjustment._fields))
        # Between two decisions, the bars since the first are traded again.
        again, decided = f"time >= '{times[0]}'", f"time >= '{times[-1]}'"
        return [
            *(Rows(name, "1", self._tables[name]) for name in _RESTATED if self._adjustments),
            self._seen(update, bool(is_revised)),
            Rows("equity", again, equity),
            Rows("positions", again, pd.DataFrame(held).assign(quantity=units[row, column])),
            Rows("fills", f"step >= {step}", track.orders.assign(step=track.orders["step"] + step)),
            *([Rows("decisions", decided, decisions)] if update.decisions else []),
            *(
                [Rows("adjustments", "0", adjustments.assign(time=times[-1]))]
                * bool(len(adjustments))
            ),
        ]

    def positions(self, update: Update) -> tuple[np.ndarray, np.ndarray, float]:
        sheet = self.orders(update)
        return sheet["held"].to_numpy(), sheet["price"].to_numpy(), update.env.state.equity.item()

    def track(self, update: Update) -> tuple[TrackRecord, np.ndarray]:
        assert update.path is not None
        return recorded_track(
            store.read(update.path, "equity", "positions", "fills")[1], update.env
        )

    def report(
        self, name: str, update: Update, orders: pd.DataFrame, result: Result | None
    ) -> Report:
        env = update.env
        fills = "at the next open" if env.market.has_opens[-1] else "at the next close"
        fills = "at that close" if env.account.fill == "close" else fills
        fills = "at their limits within the next bar" if "limit_price" in orders else fills
        section = orders_section(orders, fills, self.notes)
        return account_report(f"Paper account in {name}", [section], self.warnings, result)

    def _pending(self, snapshot: Snapshot, assets: list[str]) -> np.ndarray:
        """Return the `[asset]` units that the snapshot's recorded decision ordered."""
        table = self._tables["decisions"]
        table = table[table["time"] == snapshot.time].set_index("asset").reindex(assets)
        equity, price, held = (
            snapshot.tensors[f"state/{name}"][0].numpy() for name in ("equity", "price", "position")
        )
        units = table["target_weight"].to_numpy() * equity / price - held
        return np.where(np.abs(units * price) > 1e-9 * abs(equity), units, 0.0)

    def _seen(self, update: Update, is_revised: bool) -> Rows:
        """Return the bars to record."""
        bars, now = update.bars, update.bars.to_frame()
        if update.head is None:
            return Rows(
                "bars", "0", now[now["time"] >= bars.times[max(update.first - _BARS_BEFORE, 0)]]
            )
        if not is_revised:
            return Rows("bars", "0", now[now["time"] > update.head.last])
        old = self._tables["bars"]
        gone = (old["time"] < bars.times[0]) | ~old["asset"].isin(now["asset"].unique())
        return Rows("bars", "1", pd.concat([old[gone], now[now["time"] >= old["time"].min()]]))
