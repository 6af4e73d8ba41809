"""The limits that are checked before anything is sent."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from trl_trading.data import Bars
from trl_trading.data.quality import find_suspects
from trl_trading.live.checks import staleness
from trl_trading.live.journal import UNFINISHED, OrderRecord
from trl_trading.utils.options import Fraction, Positive, Share


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Each method returns a sentence for each breach. `docs/brokers.md` defines the limits."""

    max_order: Positive | None
    max_turnover: Positive | None
    max_loss: Share | None
    max_price_gap: Positive | None
    cash_buffer: Fraction
    allow_stale: bool
    allow_suspect: bool

    def stale_data(self, bars: Bars, now: pd.Timestamp, timezone: str | None) -> list[str]:
        if self.allow_stale or (found := staleness(bars, now, timezone)) is None:
            return []
        return [f"{found.removesuffix('.')}, or add allow_stale=true."]

    def suspect_data(self, bars: Bars, first: int, doubts: Sequence[str]) -> list[str]:
        """Check the bars from row `first` on. `doubts` are those that the account has of them."""
        if self.allow_suspect:
            return []
        found = [each.describe(bars) for each in find_suspects(bars) if each.last >= first]
        if not (found := [*found[:3], *doubts]):
            return []
        return [
            f"The data is suspect: {'; '.join(found)}. Correct it or, if it is right, run this "
            "once with allow_suspect=true."
        ]

    def price_gaps(self, closes: Mapping[str, float], quotes: Mapping[str, float]) -> list[str]:
        gaps = {asset: abs(price / closes[asset] - 1) for asset, price in quotes.items()}
        worst = max(gaps, key=gaps.__getitem__, default=None)
        if self.max_price_gap is None or worst is None or gaps[worst] <= self.max_price_gap:
            return []
        return [
            f"The broker's price of {worst}, {quotes[worst]:,.6g}, is {gaps[worst]:.1%} from the "
            f"data's last close, {closes[worst]:,.6g}. Check the data and the symbol, or raise "
            f"max_price_gap={self.max_price_gap:g}."
        ]

    def daily_loss(self, change: float, orders: Sequence[OrderRecord]) -> list[str]:
        """Check the day's return. Orders that only reduce positions may go after any loss."""
        adds = any(each.leg == "open" for each in orders)
        if self.max_loss is None or -change <= self.max_loss or not adds:
            return []
        return [
            f"The account has lost {-change:.1%} today. Wait for another day, or raise "
            f"max_loss={self.max_loss:g}."
        ]

    def order_sizes(
        self, today: Sequence[OrderRecord], multipliers: Mapping[str, float], equity: float
    ) -> list[str]:
        """Check the orders of one day, of which some are still to be sent."""

        def value(order: OrderRecord) -> float:
            quantity = order.quantity if order.status in UNFINISHED else order.filled
            return abs(quantity) * order.price * multipliers.get(order.asset, 1.0)

        found, unsent = [], [each for each in today if each.status in ("waiting", "pending")]
        largest = max(unsent, key=value, default=None)
        if largest and self.max_order is not None and value(largest) > self.max_order:
            found.append(
                f"The order for {largest.asset} is worth {value(largest):,.2f}. Check it, or raise "
                f"max_order={self.max_order:g}."
            )
        traded = sum(map(value, today))
        if unsent and self.max_turnover is not None and traded > self.max_turnover * equity:
            found.append(
                f"Today's orders are worth {traded:,.2f}, for an equity of {equity:,.2f}. Check "
                f"them, or raise max_turnover={self.max_turnover:g}."
            )
        return found
