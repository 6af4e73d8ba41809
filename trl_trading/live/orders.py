"""The table of orders that a user acts on: in real units, with an estimate of each fill."""

from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from trl_trading.envs import Orders, TradingEnv
from trl_trading.envs.blotter import reason_names, without_noise
from trl_trading.ledger import Ledger, Reason, State
from trl_trading.ledger.types import FILL_COLUMNS, MarketTables

Decision = tuple[State, Orders]  # of one account


def order_sheet(env: TradingEnv, decisions: Sequence[Decision]) -> pd.DataFrame:
    """Return a row for each decision and asset. Fills are estimated at the deciding close."""
    states, placed = zip(*decisions, strict=True)
    state = State(*map(_joined, zip(*states, strict=True)))  # type: ignore[arg-type]
    shape = states[0].position.shape
    orders = Orders(*(_joined(field, shape) for field in zip(*placed, strict=True)))  # type: ignore[arg-type]
    rows = state.bar.numpy()
    real = torch.from_numpy(env.market.adjustment[rows])
    state = state._replace(position=state.position * real, price=state.price / real)
    orders = orders._replace(quantity=orders.quantity * real)
    at_rows = state._replace(bar=torch.arange(len(rows)))
    log = previewer(env.ledger, rows, real.numpy()).step(at_rows, orders.targets(), True)[1].fills
    log = log[np.lexsort((log[:, 1], log[:, 0]))].T.reshape(-1, *real.shape)
    fill = SimpleNamespace(**dict(zip(FILL_COLUMNS, log, strict=True)))
    traded = fill.quantity if env.scheme.whole_shares else fill.ordered
    target = state._replace(position=state.position + torch.from_numpy(traded)).weights
    held = state.position.numpy()
    price = state.price.numpy() / env.market.multiplier
    columns = {
        "quantity": fill.quantity,
        "target_weight": (target if env.account.short else target.clamp_min(0)).numpy(),
        "weight": state.weights.numpy(),
        "held": held,
        "price": np.where(env.market.listed[rows], price, np.nan),
        "cost": fill.cost,
    }
    for name in "stop", "take":
        if (level := getattr(orders, name)) is not None:
            # A position that has none, such as a starting holding, gets it without a trade.
            is_bare = (getattr(state, name).numpy() == 0) & (held != 0) & (level.numpy() > 0)
            columns[name] = np.where((fill.quantity != 0) | is_bare, level, np.nan)
    reasons = np.where(env.market.tables.live[rows], fill.reason, Reason.NO_PRICE)
    return pd.DataFrame(
        {
            "decided_at": np.repeat([env.bars.label(row) for row in rows], shape[1]),
            "asset": np.tile(env.bars.assets, len(rows)),
            **{name: without_noise(values.ravel()) + 0.0 for name, values in columns.items()},
            "reason": reason_names(reasons.ravel().astype(int)),
        }
    )


def _joined(parts: Sequence[Tensor | None], shape: torch.Size | None = None) -> Tensor | None:
    """Concatenate on the CPU, with zeros for the parts that are None, unless all are."""
    if (some := next((each for each in parts if each is not None), None)) is None:
        return None
    filled = (torch.zeros_like(some) if each is None else each for each in parts)
    return torch.cat([each if shape is None else each.expand(shape) for each in filled]).cpu()


def previewer(ledger: Ledger, rows: np.ndarray, real: np.ndarray) -> Ledger:
    """Return a ledger of these rows alone, that fills at the close and logs every order.

    It counts in real shares. It has no volume cap, because the next bar's volume is not known yet.
    """
    rows, real = np.append(rows, rows[-1]), np.vstack([real, real[-1]])  # a step needs a next bar
    market = MarketTables(*(table[rows] if len(table) else table for table in ledger.market))
    market = market._replace(lots=market.lots[:0], payout=market.payout[:0])
    if len(market.volume):
        market = market._replace(volume=real * np.where(market.volume > 0, market.volume, np.inf))
    changes = {"max_volume_share": np.inf, "fills_at_close": True, "dry_run": True}
    return Ledger(market, {**ledger.settings, **changes}, ledger.asset_settings)
