"""A saved policy at the newest bars: what `orders` and `paper` share."""

import logging
from pathlib import Path
from typing import Any

import pandas as pd

from trl_trading.app import console
from trl_trading.app.assembly import sources
from trl_trading.app.config.compose import Config
from trl_trading.app.config.identity import identity
from trl_trading.app.stored import restore
from trl_trading.app.stored.policy_folder import SavedPolicy
from trl_trading.data import Bars, Period, clock
from trl_trading.envs import derive
from trl_trading.envs.episodes import Onward
from trl_trading.envs.wrapping import trading_env
from trl_trading.errors import UserError
from trl_trading.evaluation import summary
from trl_trading.live import checks
from trl_trading.live.desk import Desk
from trl_trading.live.store import Head

log = logging.getLogger(__name__)
_SHOWN = {
    "quantity": ("Buy (+) or sell", "{:+z,.6g}"),
    "price": ("Last price", "{:,.6g}"),
    "cost": ("Estimated cost", "{:,.2f}"),
    "held": ("Held", "{:z,.6g}"),
    "weight": ("Weight", "{:z.1%}"),
    "target_weight": ("Target", "{:z.1%}"),
    "stop": ("Stop-loss", "{:.1%}"),
    "take": ("Take-profit", "{:.1%}"),
}


def open_policy(run: str | None) -> SavedPolicy:
    if run is None:
        raise UserError("Say which policy to use, with run=DIR.")
    return SavedPolicy.open(run)


def policy_of(saved: SavedPolicy, head: Head, path: Path) -> SavedPolicy:
    """The run's policy or, if the run has trained on since, the one that the account began with."""
    if head.terms["policy"] == saved.digest or not (earlier := saved.earlier(head.terms["policy"])):
        return saved
    log.warning(
        f"The run has trained on since {path} began, and the account keeps the policy that it "
        "began with. To trade the newer one, start a new account."
    )
    return earlier


def make_bars(saved: SavedPolicy, config: Config, head: Head | None = None) -> Bars:
    """The data, with the policy's assets or an account's."""
    bars = restore.matched(sources.make_bars(config), saved)
    return bars if head is None else restore.limited(bars, head.terms["assets"], "The account")


def make_desk(saved: SavedPolicy, config: Config, bars: Bars, row: int) -> Desk:
    """A desk at `row`, for an account that has yet to begin or be restored."""
    period = Period("newest", row, len(bars), range(row))
    policy, env = restore.on_period(saved, config, bars, period, Onward())
    if (due := trading_env(env).decision_from(row)) != row:
        raise UserError(
            f"With env.decide_every={config.env['decide_every']}, nothing is decided at the close "
            f"of the bar at {bars.label(row)}. Ask again when such a bar as {bars.label(due)} is "
            "the newest, or start a paper account there with start=."
        )
    checks.check_history(env, row, pd.Timestamp(saved.market.get("start", bars.times[0])))
    return Desk(derive(env, num_envs=1, record=True), policy)


def resumed_desk(saved: SavedPolicy, config: Config, path: Path, head: Head) -> Desk:
    """A desk at an account's last decision, if this is its policy and these are its terms."""
    before, now = head.terms, terms(saved, config)
    anew = "start a new account, with env.cash= and env.holdings= to carry on from this one"
    if before["policy"] != now["policy"]:
        raise UserError(f"{path} is traded by another policy. Give its own run, or {anew}.")
    for key in sorted(before["identity"].keys() & now["identity"].keys()):
        if (was := before["identity"][key]) != now["identity"][key]:
            raise UserError(f"{path} has {key}={was} for good. Leave that as it is, or {anew}.")
    bars, last = make_bars(saved, config, head), clock.label(head.last)
    if bars.times[-1] < head.last:
        raise UserError(
            f"The data ends at {bars.label(-1)}, but {path} has seen {last}. Use newer data."
        )
    if head.snapshot.time not in bars.times:
        decided = clock.label(head.snapshot.time)
        raise UserError(
            f"The data lacks the bar at {decided}, where {path} last decided. Use data with it."
        )
    return make_desk(saved, config, bars, int(bars.times.searchsorted(head.snapshot.time)))


def terms(saved: SavedPolicy, config: Config) -> dict[str, Any]:
    """What an account keeps for good, as JSON gives it back."""
    settings = identity(config, None, []).items()
    return {
        "policy": saved.digest,
        "settings": {"env": config.env, "transforms": config.transforms},
        "identity": {
            k: v for k, v in settings if k.startswith(("env.", "transforms.", "the transforms"))
        },
    }


def show_orders(desk: Desk, config: Config) -> pd.DataFrame:
    """Print the orders for after the newest bar, with any warning about the data."""
    base, orders = desk.base, desk.orders()
    now = pd.Timestamp.now("UTC").tz_localize(None)
    checks.warn_if_untimely(
        base.bars, now, config.data.get("timezone") or config.env.get("timezone")
    )
    for warning in base.broker.warnings():
        log.warning(warning)
    checks.warn_if_lapsed(desk.env)
    checks.warn_if_strange(desk.env, desk.step)
    state, when = base.state, "at that close" if base.broker.fill == "close" else "at the next open"
    console.say(
        f"At the close of {base.bars.close_label(-1)} the account is worth "
        f"{state.equity.item():,.2f}, with {state.cash.item():z,.2f} in cash."
    )
    if not desk.decides:
        wait = base.decide_every - int(state.bar - desk.step["bar"])
        console.say(f"The policy next decides in {wait} bar{'s' * (wait > 1)}.")
    if state.halted.item():
        console.say("A rule or ruin has ended it, so it only closes what it holds.")
    table = orders.set_index("asset")
    if len(idle := table.index[(table["reason"] == "no_price") & table["price"].notna()]):
        console.say(f"No price on that bar, so untradable: {', '.join(idle)}.")
    table = table[(table[["quantity", "held", "target_weight"]] != 0).any(axis="columns")]
    shown = summary.formatted(table, {k: v for k, v in _SHOWN.items() if k in table})
    console.say(f"Orders, to fill {when}:" if table["quantity"].any() else "There are no orders.")
    if len(table):
        console.table(shown.assign(Note=table["reason"].replace("order", "")))
    return orders
