"""The costs and rates in force, and what each did to an account."""

import numpy as np

from trl_trading.envs import AccountConfig
from trl_trading.envs.account import LOAN_SPREAD
from trl_trading.envs.blotter import ACCRUALS, TrackRecord
from trl_trading.stats.metrics import finite_or_none

_COSTS = {
    "fee": "a fee of {} on each side",
    "sell_fee": "on sales a fee of {} instead",
    "min_fee": "a fee of at least {}",
    "spread": "a spread of {}",
    "impact": "impact of {} at a bar's whole volume",
    "roll_cost": "{} a year for rolling",
    "borrow_rate": "borrow fees of {} a year",
    "funding_rate": "funding of {} a period",
    "delist_haircut": "a loss of {} on delisting",
}


def describe_costs(account: AccountConfig) -> str:
    """State every cost that the account pays, with its key, and its rates of interest."""
    paid = [
        f"{text.format(_amount(name, value))} (env.{name})"
        for name, text in _COSTS.items()
        if (value := getattr(account, name)) or (name == "sell_fee" and value == 0)
    ]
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
    return f"Costs in force: {', '.join(paid) or 'none'}. {', '.join(interest)}."


def _amount(name: str, value: float | dict[str, float] | str | None) -> str:
    if value is None:
        return f"the cash rate plus {LOAN_SPREAD:.1%}"
    if isinstance(value, str):
        return f"the column {value}"
    values = sorted(value.values()) if isinstance(value, dict) else [value]
    ends = dict.fromkeys((values[0], values[-1]))
    return " to ".join(f"{v:,g}" if name == "min_fee" else f"{100 * v:.3g}%" for v in ends)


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
