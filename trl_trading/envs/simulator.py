"""Moving accounts from one close to the next."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trl_trading import ledger
from trl_trading.envs.account import AccountConfig, Orders, State, per_asset
from trl_trading.envs.blotter import Blotter
from trl_trading.envs.market import Market
from trl_trading.envs.plain import PlainBar
from trl_trading.envs.rules import Rule
from trl_trading.errors import OptionError, UserError
from trl_trading.ledger import Fill, Quote, Range, Reason, Terms, Triggers
from trl_trading.ledger.types import may_hold, surely_all


class Simulator:
    """The order of events within a bar. It holds no account: states go in and come out.

    Args:
        whole_shares: trade whole units, and ration cash from the largest order down.
    """

    def __init__(
        self, market: Market, account: AccountConfig, rules: Sequence[Rule], whole_shares: bool
    ) -> None:
        self.market, self.account, self.rules = market, account, rules
        lot = account.lot_size or (1.0 if whole_shares else None)
        self.terms = Terms(
            buy_fee=self._per_asset("fee", account.fee),
            sell_fee=None
            if account.sell_fee is None
            else self._per_asset("sell_fee", account.sell_fee),
            min_fee=account.min_fee,
            impact=account.impact,
            max_volume_share=account.max_volume_share,
            short=account.short,
            leverage=account.leverage,
            lot=None if lot is None else self._per_asset("lot_size", lot),
            min_trade=account.min_trade,
            no_trade_band=account.no_trade_band,
            largest_first=whole_shares,
        )
        self.holdings = self._per_asset("holdings", account.holdings or {}, 0.0)
        borrow_rate = self._per_asset("borrow_rate", account.borrow_rate)
        self._borrow_rate = borrow_rate if account.borrow_rate else None
        self._accrues = bool(
            account.cash_rate or account.loan_rate or account.borrow_rate or account.funding_rate
        )
        schedules = [(rule.reason, rule.schedule(market.bars, account)) for rule in rules]
        self._after_decision, self._at_open, self._at_close = (
            [(why, market.tensor(when[i])) for why, when in schedules if when[i] is not None]
            for i in range(3)
        )
        # Whether an account can end before its bars do.
        debts = account.on_margin or account.cash < 0 or account.funding_rate or account.min_fee
        ending = any(type(rule).ends is not Rule.ends for rule in rules)
        self.can_halt = bool(debts or ending or market.delisted is not None)
        at_close = account.fill == "close"
        self.plain = PlainBar(market, self.terms, at_close) if self._is_plain() else None

    def open(self, bar: Tensor, end: Tensor, brackets: bool) -> State:
        """New accounts at the close of `bar` (`[B]`), able to hold stops if `brackets`."""
        price = self.market.close.index_select(0, bar)
        cash = torch.full_like(price[:, :1], self.account.cash)
        position = self.holdings.repeat(len(bar), 1)
        equity = ledger.equity(ledger.Account(cash, position), price)
        if self.account.holdings and (equity <= 0).any():
            raise OptionError("holdings", " and env.cash add up to nothing or less. Add cash.")
        tradable = self.market.live.index_select(0, bar)
        halted = torch.zeros_like(cash, dtype=torch.int64)
        state = State(bar, end, cash, position, price, tradable, equity, equity, equity, halted)
        if not brackets:
            return state
        none, never = torch.zeros_like(price), torch.full_like(price, -1, dtype=torch.int64)
        return state._replace(entry=price, stop=none, take=none, stopped_at=never)

    def advance(self, state: State, orders: Orders | None, blotter: Blotter | None) -> State:
        """Fill the orders decided at `state`'s close, and go on to the next close."""
        orders = self._overrule(state, orders, explain=blotter is not None)
        if self.plain is not None and _fuses(state, orders):
            state = self.plain(state, orders, blotter)
        else:
            state = self._pass_bar(state, orders, blotter)
        for rule in self.rules:
            if (ends := rule.ends(state)) is not None:
                halted = state.halted.masked_fill(ends & (state.halted == 0), rule.reason)
                state = state._replace(halted=halted)
        if blotter is not None:
            blotter.mark(state)
        return state

    def _pass_bar(self, state: State, orders: Orders | None, blotter: Blotter | None) -> State:
        market, bar, coming = self.market, state.bar, state.bar + 1
        if orders is not None:
            state = _protected(state, orders)
        if orders is not None and self.account.fill == "close":
            state = self._trade(state, orders, bar, market.quote(bar, state.price), blotter)
            orders = None
        if self._accrues:
            state = self._accrue(state, state.price, market.years_before.index_select(0, coming))

        opening = market.quote(coming, market.open.index_select(0, coming))
        state, exited = self._exit_at_open(state, coming, opening, blotter)
        if orders is not None:
            if exited is not None:  # they were sized for a position that has just gone
                orders = orders._replace(quantity=orders.quantity * ~exited)
            state = self._trade(state, orders, coming, opening, blotter)
        if self._accrues:
            state = self._accrue(state, opening.price, market.years_during.index_select(0, coming))
        if state.entry is not None or self.account.on_margin:
            state = self._protect(state, coming, opening, exited, blotter)

        closing = opening._replace(price=market.close.index_select(0, coming))
        for why, due in self._at_close:
            fill = ledger.close_out(state.account, due[coming], closing, self.terms, why)
            state = self._book(state, coming, fill, blotter)
        if market.delisted is not None:
            gone = -state.position * market.delisted.index_select(0, coming)
            haircut = gone.abs() * closing.price * self.account.delist_haircut
            usual = ledger.trading_cost(gone, closing._replace(volume=None), self.terms)
            fill = Fill(gone, closing.price, haircut + usual, Reason.DELISTED)
            state = self._book(state, coming, fill, blotter)
        return self._mark(state, coming, closing)

    def exit_at(self, state: State, where: Tensor, price: Tensor, blotter: Blotter) -> State:
        """Amend the bar that has just closed: the positions `where` left at `price` within it."""
        blotter.unmark()
        quote = self.market.quote(state.bar, price)
        fill = ledger.close_out(state.account, where, quote, self.terms, Reason.STOP_LOSS)
        state = self._book(state, state.bar, fill, blotter)
        state = self._mark(state, state.bar, quote._replace(price=state.price))
        blotter.mark(state)
        return state

    def preview(self, state: State, orders: Orders, real: Tensor) -> tuple[State, Orders, Fill]:
        """Estimate the fills at the last close, with no volume cap."""
        state = state._replace(position=state.position * real, price=state.price / real)
        placed = self._overrule(state, orders._replace(quantity=orders.quantity * real), True)
        assert placed is not None
        quote = self.market.quote(state.bar, state.price)
        if quote.volume is not None:
            quote = quote._replace(volume=real * quote.volume.where(quote.volume > 0, torch.inf))
        terms = self.terms._replace(max_volume_share=None)
        fill = ledger.execute(state.account, placed.quantity, quote, terms, placed.reason)
        return state, placed, fill

    def _overrule(self, state: State, orders: Orders | None, explain: bool) -> Orders | None:
        """Replace the orders of accounts that must hold nothing by exits."""
        forced = state.halted
        for why, due in self._after_decision:
            forced = torch.where(due[state.bar] & (forced == 0), why, forced)
        overruled = may_hold(forced)
        if orders is None:
            if not overruled:
                return None
            orders = Orders(torch.zeros_like(state.position))
        quantity, reason = orders.quantity, forced if orders.reason is None else orders.reason
        if quantity.shape != state.position.shape:
            quantity = _per_position(quantity, state)
        if overruled:
            exits = forced > 0
            quantity = torch.where(exits, -state.position, quantity)
            reason = torch.where(exits, forced, reason)
        if not surely_all(state.tradable):
            quantity = quantity * state.tradable
        quantity = quantity.double()
        return Orders(quantity, reason.expand_as(quantity) if explain else None, *orders[2:])

    def _trade(
        self, state: State, orders: Orders, bar: Tensor, quote: Quote, blotter: Blotter | None
    ) -> State:
        fill = ledger.execute(state.account, orders.quantity, quote, self.terms, orders.reason)
        if blotter is not None:
            blotter.decide(bar, orders.quantity, fill)
        before, (cash, position) = state.position, ledger.settle(state.account, fill)
        state = state._replace(cash=cash, position=position)
        if state.entry is None or state.stop is None or state.take is None:
            return state
        grows = fill.quantity * position > 0
        none = torch.zeros_like(position)
        return state._replace(
            entry=ledger.average_entry(state.entry, before, fill.quantity, fill.price),
            stop=torch.where(grows, none if orders.stop is None else orders.stop, state.stop),
            take=torch.where(grows, none if orders.take is None else orders.take, state.take),
        )

    def _exit_at_open(
        self, state: State, bar: Tensor, opening: Quote, blotter: Blotter | None
    ) -> tuple[State, Tensor | None]:
        """Exits that come before new orders. Also gives `[B, A]` bool, the positions they hit."""
        exited = None
        if state.entry is not None:
            hit = _triggers(state, Range(opening.price, opening.price, opening.price))
            state, exited = self._exit(state, bar, opening, hit, blotter), hit.stopped | hit.taken
        for why, due in self._at_open:
            fill = ledger.close_out(state.account, due[bar], opening, self.terms, why)
            state = self._book(state, bar, fill, blotter)
            exited = (fill.quantity != 0) | (False if exited is None else exited)
        return state, exited

    def _protect(
        self,
        state: State,
        bar: Tensor,
        quote: Quote,
        exited: Tensor | None,
        blotter: Blotter | None,
    ) -> State:
        """Margin calls, stop-losses and take-profits, from the open through the bar's range."""
        prices = self.market.range(bar, quote.price)
        worst = prices.against(state.position)
        if state.entry is None or exited is None:
            return self._liquidate(state, bar, quote, worst, blotter)
        hit = _triggers(state, prices)
        hit = hit._replace(stopped=hit.stopped & ~exited, taken=hit.taken & ~exited)
        if self.account.on_margin:  # a position that leaves at its stop falls no further
            state = self._liquidate(state, bar, quote, hit.price.where(hit.stopped, worst), blotter)
        state = self._exit(state, bar, quote, hit, blotter)
        if self.account.on_margin and quote.volume is not None:  # a stop may have filled in part
            state = self._liquidate(state, bar, quote, worst, blotter)
        return state

    def _exit(
        self, state: State, bar: Tensor, quote: Quote, hit: Triggers, blotter: Blotter | None
    ) -> State:
        assert state.stop is not None and state.stopped_at is not None
        wanted = -state.position * ((hit.stopped | hit.taken) & quote.live)
        quote = quote._replace(price=hit.price)
        quantity = ledger.within_volume(wanted, quote, self.terms)
        why = torch.where(hit.stopped, Reason.STOP_LOSS, Reason.TAKE_PROFIT)
        fill = Fill(quantity, hit.price, ledger.trading_cost(quantity, quote, self.terms), why)
        stopped = hit.stopped & (wanted != 0)
        return self._book(state, bar, fill, blotter)._replace(
            stop=state.stop.masked_fill(stopped, -1.0),  # what the volume left goes on selling
            stopped_at=torch.where(stopped, bar[:, None], state.stopped_at),
        )

    def _liquidate(
        self, state: State, bar: Tensor, opening: Quote, worst: Tensor, blotter: Blotter | None
    ) -> State:
        margin = self.account.maintenance_margin
        called, price = ledger.margin_call(state.account, opening.price, worst, margin)
        quote = opening._replace(price=price)
        fill = ledger.close_out(state.account, called, quote, self.terms, Reason.LIQUIDATION)
        return self._book(state, bar, fill, blotter)

    def _book(self, state: State, bar: Tensor, fill: Fill, blotter: Blotter | None) -> State:
        if blotter is not None and fill.quantity.any():
            blotter.trade(bar, fill.quantity, fill)
        cash, position = ledger.settle(state.account, fill)
        return state._replace(cash=cash, position=position)

    def _accrue(self, state: State, price: Tensor, years: Tensor) -> State:
        funding = self.market.funding
        account = ledger.accrue(
            state.account,
            price,
            years,
            cash_rate=self.account.cash_rate,
            loan_rate=self.account.loan_rate,
            borrow_rate=self._borrow_rate,
            funding_rate=None if funding is None else funding.index_select(0, state.bar),
        )
        return state._replace(cash=account.cash)

    def _mark(self, state: State, bar: Tensor, closing: Quote) -> State:
        equity = ledger.equity(state.account, closing.price)
        ruined = equity <= ledger.RUINED * state.equity
        return state._replace(
            bar=bar,
            price=closing.price,
            tradable=closing.live,
            equity=equity,
            peak=torch.maximum(state.peak, equity),
            halted=state.halted.masked_fill(ruined, Reason.RUIN),
        )

    def _is_plain(self) -> bool:
        """Whether every bar is the plain case that the ledger has a fused loop for."""
        market, terms = self.market, self.terms
        costs = terms.min_fee or terms.min_trade or terms.no_trade_band or self._accrues
        tables = (market.volume, market.spread, market.delisted)
        return (
            market.device.type == "cpu"
            and not (terms.short or terms.leverage != 1 or costs or self._at_open or self._at_close)
            and all(table is None for table in tables)
        )

    def _per_asset(
        self, option: str, value: float | dict[str, float], rest: float | None = None
    ) -> Tensor:
        values = per_asset(option, value, self.market.bars.assets, rest)
        return self.market.tensor(np.array(values, dtype=float))


def _per_position(quantity: Tensor, state: State) -> Tensor:
    """Orders broadcast to `[B, A]`. The fused loop would read past the end of any other shape."""
    try:
        return quantity.expand_as(state.position)
    except RuntimeError:
        raise UserError(
            f"The orders have shape {list(quantity.shape)}, but should have a row per account and "
            f"a column per asset: {list(state.position.shape)}. Check the action, and any scheme "
            "or overlay of your own."
        ) from None


def _protected(state: State, orders: Orders) -> State:
    """Give the orders' stops and takes to positions that have none, such as starting holdings."""
    for name in "stop", "take":
        own, given = getattr(state, name), getattr(orders, name)
        if own is not None and given is not None:
            state = state._replace(**{name: torch.where(own == 0, given, own)})
    return state


def _fuses(state: State, orders: Orders | None) -> bool:
    """The fused loop knows no stops, and passes no gradient."""
    asked = orders is not None and orders.quantity.requires_grad
    traced = asked or state.equity.requires_grad or torch.compiler.is_compiling()
    return state.entry is None and not traced


def _triggers(state: State, prices: Range) -> Triggers:
    assert state.entry is not None and state.stop is not None and state.take is not None
    return ledger.bracket_triggers(state.position, state.entry, state.stop, state.take, prices)
