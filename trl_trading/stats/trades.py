"""From fills to round trips."""

import numpy as np
import pandas as pd


def round_trips(fills: pd.DataFrame) -> dict[str, float | None]:
    """Figures of the trips from no position in an asset back to none, or to the other side.

    Args:
        fills: `asset`, `step`, `quantity`, `value` (unsigned) and `cost`, in order of time. Every
            position must start from nothing and end in nothing.
    """
    fills = fills[fills["quantity"] != 0].sort_values("asset", kind="stable")
    quantity, step = fills["quantity"].to_numpy(), fills["step"].to_numpy()
    before = fills.groupby("asset")["quantity"].cumsum().to_numpy() - quantity
    # The share of each fill that closes a position; rounding leaves specks on both sides.
    closing = (-before / quantity).clip(0, 1).round(9)
    flat = np.abs(before + closing * quantity) <= 1e-8 * np.abs(quantity)
    starts = flat & (closing < 1)
    opened = np.cumsum(starts)
    flow = -np.sign(quantity) * fills["value"].to_numpy() - fills["cost"].to_numpy()
    parts = pd.DataFrame(
        {
            "trip": np.concatenate([opened - starts, opened]),
            "share": np.concatenate([closing, 1 - closing]),
            "step": np.tile(step, 2),
        }
    )
    trips = parts.assign(flow=parts["share"] * np.tile(flow, 2))[parts["share"] > 0].groupby("trip")
    profit, bars = trips["flow"].sum(), trips["step"].max() - trips["step"].min()
    won, lost = profit[profit > 0].sum(), -profit[profit < 0].sum()
    return {
        "round_trips": len(profit),
        "win_rate": float((profit > 0).mean()) if len(profit) else None,
        "mean_profit": float(profit.mean()) if len(profit) else None,
        "profit_factor": float(won / lost) if lost else None,
        "mean_bars_held": float(bars.mean()) if len(profit) else None,
    }
