"""`orders`: what to trade after the newest bar."""

from dataclasses import replace
from pathlib import Path

from trl_trading import storage
from trl_trading.app import console
from trl_trading.app.assembly.process import isolated
from trl_trading.app.config.compose import Config
from trl_trading.app.stored import folders
from trl_trading.app.stored.policy_folder import SavedPolicy
from trl_trading.app.work import desks
from trl_trading.envs import MaxDrawdown, ProfitTarget
from trl_trading.envs.wrapping import is_shipped, pipeline
from trl_trading.errors import UserError
from trl_trading.evaluation.result import as_text
from trl_trading.live import store
from trl_trading.live.desk import Desk
from trl_trading.live.holdings import read_holdings
from trl_trading.live.paper import RESTATED, Update
from trl_trading.policies import Policy
from trl_trading.transforms import AccountHistory, Feedback, MarketFeature

_FILE, _HEADER = "orders.csv", b"decided_at,asset,quantity,target_weight,weight,held,price,cost,"


def command(config: Config, run: str | None, holdings: str | None, account: str | None) -> None:
    saved = desks.open_policy(run)
    if holdings and account:
        raise UserError("An account has its own holdings. Give holdings= or account=, not both.")
    folder = folders.named(config) if config.out else folders.choose(config, "orders")
    _earlier_orders(folder)
    with isolated(config.seed, config.threads):
        if account is None:
            desk = _from_holdings(saved, config, holdings)
        else:
            desk = _from_account(saved, config, Path(account).expanduser())
        orders = desks.show_orders(desk, config)
    with storage.locked(folder), storage.staging(folder, _earlier_orders(folder)) as stage:
        orders.assign(asset=orders["asset"].map(as_text)).to_csv(stage / _FILE, index=False)
    console.say(f"Wrote {folder / _FILE}.")


def _earlier_orders(folder: Path) -> list[str]:
    """Orders are asked for every day, so they replace yesterday's file, and no other."""
    if (folder / _FILE).is_file():
        with (folder / _FILE).open("rb") as file:
            if file.read(len(_HEADER)) == _HEADER:
                return [_FILE]
    storage.require_free(folder, [_FILE])
    return []


def _from_holdings(saved: SavedPolicy, config: Config, holdings: str | None) -> Desk:
    bars = desks.make_bars(saved, config)
    if holdings is not None:
        cash, held = read_holdings(Path(holdings).expanduser(), bars, config.env["short"])
        config = replace(config, env=config.env | {"cash": cash, "holdings": held or None})
    desk = desks.make_desk(saved, config, bars, len(bars) - 1)
    desk.begin()
    if holdings is None:
        console.say("With no holdings= or account=, these are the first orders of a new account.")
    elif assumed := _assumed(desk):
        console.say(
            f"A holdings file has no memory, so it is assumed that {'; that '.join(assumed)}. "
            "With account=, a paper account gives all of that exactly."
        )
    return desk


def _from_account(saved: SavedPolicy, config: Config, path: Path) -> Desk:
    head, tables = store.read(path, *RESTATED)
    if head is None:
        raise UserError(f"There is no paper account at {path}. Start one with `paper`.")
    saved = desks.policy_of(saved, head, path)
    update = Update(desks.resumed_desk(saved, config, path, head), head, tables)
    update.warn()
    if update.new_bars:
        console.say("The account is behind the data. These orders follow what `paper` will record.")
    return update.desk


def _assumed(desk: Desk) -> list[str]:
    base, transforms = desk.base, pipeline(desk.env)
    foreign = [t for t in transforms if not is_shipped(t) and not isinstance(t, MarketFeature)]
    assumptions = {
        "the recurrent state is zero": isinstance(desk.agent, Policy) and desk.agent.state_size,
        "positions were entered at the newest close, with no stop set": base.brackets,
        "the account has had no drawdown and no profit": any(
            isinstance(rule, MaxDrawdown | ProfitTarget) for rule in base.rules
        ),
        "the account has no history": any(
            isinstance(each, AccountHistory | Feedback) for each in transforms
        ),
        "the newest bar is one to decide on": base.decide_every > 1,
        **{f"{type(each).__name__} starts afresh": True for each in foreign},
    }
    return [text for text, applies in assumptions.items() if applies]
