"""The whole lots that best track a portfolio of fractions."""

import numpy as np

from trl_trading.data import indicators
from trl_trading.data.risk import Correlations
from trl_trading.envs import Orders, State
from trl_trading.envs.account import per_asset
from trl_trading.errors import UserError
from trl_trading.ledger import Reason
from trl_trading.ledger.jit import cached
from trl_trading.transforms.overlays import Constraint, replaced
from trl_trading.utils.parts import pure

_SHRINKAGE = 0.25
# A trade must win back its cost within about a month, in a book with a Sharpe ratio of 1. That
# makes a cost count for this many times the book's volatility, beside the tracking variance.
_COST_WEIGHT = 25.0
_UNKNOWN_VOLATILITY = 0.3


@pure
class TrackingLots(Constraint):
    """Hold the whole lots with the least tracking variance against the target, plus trading costs.

    An asset whose lot is too large is then made up for by those that move with it. No position is
    on the other side than its target. It must come first in a pipeline, and so act last.
    """

    lookback = 300

    def prepare(self) -> None:
        super().prepare()
        bars, ledger = self.env.bars, self.env.ledger
        self._lot = np.array(per_asset("lot_size", self.env.account.lot_size, bars))
        if not self._lot.all():
            raise UserError("env.rounding=tracking needs lots. Set env.lot_size=1, or drop it.")
        costs = ledger.asset_settings
        self._cost = np.add(costs["buy_fee"], costs["sell_fee"]) / 2 + costs["half_spread"]
        self._volatility = np.nan_to_num(indicators.volatility(bars), nan=_UNKNOWN_VOLATILITY)
        self._model = Correlations(bars, _SHRINKAGE)

    def adjust(self, orders: Orders, state: State) -> Orders:
        market = self.env.market
        units = state.price / state.equity.clamp_min(1e-30)
        given = (self._wanted(orders, state), units, state.position, state.tradable, state.bar)
        quantities = []
        for wanted, unit, held, is_free, row in zip(
            *(each.numpy(force=True) for each in given), strict=True
        ):
            lot = self._lot / market.adjustment[row]
            size, spreads = lot * unit, market.tables.spread
            matrix = self._model.in_force(row)
            cost = size * (self._cost + (spreads[row] / 2 if len(spreads) else 0.0))
            cost = np.maximum(cost, self.env.account.min_fee * unit / market.tables.close[row])
            bounds = np.where(
                is_free, np.trunc(self._bounds / size) * [wanted < 0, wanted > 0], held / lot
            )
            risk = size * self._volatility[row]
            lots = _best_lots(
                wanted / size, held / lot, bounds, risk, matrix, cost, size / self._gross
            )
            quantities.append(np.where(abs(lots - held / lot) < 1e-6, 0.0, lots * lot - held))
        quantity = market.tensor(np.stack(quantities))
        is_changed = state.tradable & (quantity != orders.quantity)
        return replaced(orders, is_changed, quantity, Reason.LOT_SIZE)


def _best_lots(
    target: np.ndarray,
    held: np.ndarray,
    bounds: np.ndarray,
    risk: np.ndarray,
    matrix: np.ndarray,
    cost: np.ndarray,
    gross: np.ndarray,
) -> np.ndarray:
    """Search from the holdings and from the target, and return the better lots.

    Args:
        risk, cost, gross: by asset, one lot's volatility, cost, and share of the gross limit.
    """
    exposure = target * risk
    # Costs hold a position back by a lot or so at most, so that a large account follows closely.
    penalty = np.minimum(
        _COST_WEIGHT * abs(exposure @ matrix @ exposure) ** 0.5 * cost, 2 * risk**2
    )
    starts = [
        np.where(bounds[0] == bounds[1], bounds[0], each.clip(*bounds))
        for each in (np.trunc(target + 1e-9 * np.sign(target)), held.round())
    ]
    found = [
        _descend(lots, target, held, bounds, risk, matrix, penalty, gross)
        for number, lots in enumerate(starts)
        if not number or abs(lots) @ gross <= 1
    ]
    return starts[int(np.argmin(found))]


@cached
def _descend(
    lots: np.ndarray,
    target: np.ndarray,
    held: np.ndarray,
    bounds: np.ndarray,
    risk: np.ndarray,
    matrix: np.ndarray,
    penalty: np.ndarray,
    gross: np.ndarray,
) -> float:
    """Make the best change to one asset's `lots`, in place, until none helps. Return the loss."""
    count = len(lots)
    slope, room = np.zeros(count), 1.0
    for index in range(count):
        room -= abs(lots[index]) * gross[index]
        for other in range(count):
            slope[other] += matrix[index, other] * (lots[index] - target[index]) * risk[index]
    for _ in range(20 * count):
        best, chosen, move = -1e-18, -1, 0.0
        for index in range(count):
            now, low, high = lots[index], bounds[0, index], bounds[1, index]
            if low == high:
                continue
            most = np.floor(abs(now) + max(room, 0.0) / gross[index])
            free, band = now - slope[index] / risk[index], penalty[index] / (2 * risk[index] ** 2)
            for each in free - band, free + band, held[index]:
                step = min(max(np.rint(each), low, -most), high, most) - now
                paid = abs(now + step - held[index]) - abs(now - held[index])
                change = step * risk[index] * (2 * slope[index] + step * risk[index])
                if change + penalty[index] * paid < best:
                    best, chosen, move = change + penalty[index] * paid, index, step
        if chosen < 0:
            break
        room -= (abs(lots[chosen] + move) - abs(lots[chosen])) * gross[chosen]
        lots[chosen] += move
        for other in range(count):
            slope[other] += matrix[chosen, other] * move * risk[chosen]
    loss = 0.0
    for index in range(count):
        loss += slope[index] * (lots[index] - target[index]) * risk[index]
        loss += penalty[index] * abs(lots[index] - held[index])
    return loss
