"""The costs, rates and limits in force, and where an account's profit came from."""

import numpy as np
import pandas as pd

from trl_trading.envs import TradingEnv
from trl_trading.envs.account import LOAN_SPREAD, SETTINGS
from trl_trading.envs.blotter import ACCRUALS, TrackRecord
from trl_trading.stats.metrics import MIN_RETURNS, finite_or_none

_NEAR = 0.1  # a volatility within this fraction of its target has met it


def describe_costs(env: TradingEnv) -> str:
    """State every cost that the account pays, with its key, and its rates of interest."""
    account = env.account
    paid = [
        f"{setting.says.format(_amount(name, value))} (env.{name})"
        for name, setting in SETTINGS.items()
        if setting.says
        and ((value := getattr(account, name)) or (value == 0 and setting.usual is None))
    ]
    if env.is_extended:
        own = ", ".join(f"{name}={value}" for name, value in env.own_arguments.items())
        paid.append(
            f"whatever {type(env).__name__}({own}) charges, which `orders` does not estimate"
        )
    limits = " The agent places limit orders, and the baselines market orders." * (
        account.order_type == "limit"
    )
    if env.bars.exchange_rate is not None:
        limits = (
            f" Amounts are in {(account.currency or 'USD').upper()}, and each price in its own "
            "currency."
        )
    rates = {"cash_rate": f"{'Collateral' if account.futures else 'Cash'} earns"}
    if account.short and not account.futures:
        rates["short_rate"] = "short proceeds earn"
    if account.on_margin and not account.futures:
        rates["loan_rate"] = "loans cost"
    interest = [
        f"{text} nothing"
        if (v := vars(account)[name]) == 0
        else f"{text} {_amount(name, v)} a year"
        for name, text in rates.items()
    ]
    return f"Costs in force: {', '.join(paid) or 'none'}. {', '.join(interest)}.{limits}"


def _amount(name: str, value: float | dict[str, float] | str | None) -> str:
    if value is None:
        return f"the cash rate plus {LOAN_SPREAD:.1%}"
    if isinstance(value, str):
        return f"the column {value}"
    values = sorted(value.values()) if isinstance(value, dict) else [value]
    ends = dict.fromkeys((values[0], values[-1]))
    return " to ".join(f"{v:,g}" if name == "min_fee" else f"{100 * v:.3g}%" for v in ends)


def limit_notes(env: TradingEnv, weights: pd.DataFrame) -> tuple[str, ...]:
    """Say what kept an account with these weights at each close from its target volatility."""
    if not (target := env.needs.volatility) or len(weights) <= MIN_RETURNS:
        return ()
    rows = slice(*env.bars.times.slice_locs(*weights.index[[0, -1]]))
    close, held = env.market.tables.close[rows], weights.to_numpy()
    gains = held[:-1] * (close[1:] / close[:-1] - 1)
    volatility = gains.sum(1).std() * env.bars.bars_per_year_in(rows) ** 0.5
    if abs(volatility / target - 1) <= _NEAR:
        return ()
    (_, highest), most = env.scheme.weight_limits(env.account, held.shape[1])
    gross, drifted = abs(held).sum(1), (held[:-1] + gains) / (1 + gains.sum(1, keepdims=True))
    trades = abs(held[1:] - drifted).sum(1) > 1e-3 * gross[1:]
    key = "leverage" if most == env.account.leverage else "max_gross"
    lower = {
        f"it was at its limit of env.{key}={most:g}": gross > 0.9 * most,
        "a position was at its limit of env.max_weight": (abs(held) > 0.9 * highest).any(1),
        "it held no position": gross == 0,
    }
    limit = max(lower, key=lambda name: lower[name].mean())
    if volatility < target and lower[limit].mean() > _NEAR:
        why = f"{limit} on {lower[limit].mean():.0%} of the bars"
    elif volatility < target and env.account.lot_size:
        why = "its positions are whole multiples of env.lot_size"
    elif trades.mean() < 0.5:
        why = f"its weights are scaled only when it trades, on {trades.mean():.0%} of the bars"
    else:
        why = "the estimate over env.volatility_bars lagged the market, or another limit acted"
    return (f"The volatility was {volatility:.1%}, not env.target_volatility={target:g}: {why}.",)


def itemize(track: TrackRecord) -> dict[str, float | None]:
    """Split the change in equity into price moves, costs and financing."""
    steps, orders = len(track.equity) - 1, track.orders
    costs = np.bincount(orders["step"].to_numpy(int), orders["cost"], minlength=steps)[:steps]
    gains = np.diff(track.equity) + costs - track.accruals.sum(1)
    solvent = np.where(track.equity > 0, track.equity, np.inf)
    accrued = dict(zip(ACCRUALS, track.accruals.sum(0) + 0.0, strict=True))
    with np.errstate(over="ignore"):
        figures = {
            "net_exposure": (track.net / solvent)[1:].mean() if steps else None,
            "gross_return": np.prod((1 + gains / solvent[:-1]).clip(min=0)) - 1,
            "price_gain": gains.sum(),
            "roll_costs": 0.0 - accrued.pop("roll"),
        }
    return {name: finite_or_none(value) for name, value in (figures | accrued).items()}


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
