"""Where a result's profit came from: assets, sides, groups and benchmarks."""

import numpy as np
import pandas as pd

from trl_trading.envs import TradingEnv
from trl_trading.envs.blotter import TrackRecord


def profit_by_asset(env: TradingEnv, track: TrackRecord, positions: np.ndarray) -> pd.DataFrame:
    """Return each asset's price gain while `long` and while `short`, and its trading `costs`.

    Args:
        positions: `[bar, asset]` units at each close.
    """
    close, orders = env.market.tables.close[track.rows], track.orders
    orders = orders[orders["quantity"] != 0]
    step = orders["step"].to_numpy(int)
    asset = pd.Index(env.bars.assets).get_indexer(pd.Index(orders["asset"]))
    quantity, paid = orders["quantity"].to_numpy(), orders["price"] * env.market.multiplier[asset]
    before = positions[0, asset] + pd.Series(quantity).groupby(asset).cumsum().to_numpy() - quantity
    to_close, gains = close[step + 1, asset] - paid.to_numpy(), {}
    for name, side in ("long", np.maximum), ("short", np.minimum):
        traded = (side(before + quantity, 0) - side(before, 0)) * to_close
        held = np.einsum("ta,ta->a", side(positions[:-1], 0), np.diff(close, axis=0))
        gains[name] = held + np.bincount(asset, traded, len(held))
    costs = np.bincount(asset, orders["cost"], close.shape[1])
    return pd.DataFrame({**gains, "costs": costs}, list(env.bars.assets), dtype=float)


def profit_by_group(profits: pd.DataFrame, info: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Sum `profit_by_asset` over each column of `info` that sorts the assets into a few groups."""
    return {
        str(name): profits.groupby(info[name].astype("str").fillna("none")).sum()
        for name in info
        if 1 < info[name].nunique() <= min(len(info) / 2 + 1, 30) and _are_labels(info[name])
    }


def _are_labels(column: pd.Series) -> bool:
    """Whether a column holds text other than dates, or whole numbers under a group's name."""
    if column.dtype.kind not in "fiu":
        return not column.dropna().astype("str").str.match(r"\d{4}-\d\d-\d\d").all()
    is_group = str(column.name).lower().endswith(("sector", "industry", "group", "class"))
    return is_group and bool((column.dropna() % 1 == 0).all())
