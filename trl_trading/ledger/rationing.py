"""Cutting orders to what an account can pay for."""

from collections.abc import Callable

import torch
from torch import Tensor

from trl_trading.ledger.types import Terms, can_look

# Maps [B, A] quantities to the [B, A] room that each takes up. It is convex in each quantity.
Need = Callable[[Tensor], Tensor]
# Cut orders stop this fraction short, so that rounding cannot overdraw the account.
MARGIN = 1e-12
LOT_NUDGE = 1 + 1e-11  # keeps 0.3 / 0.1 from counting as two lots
_REFINEMENTS = 6


def whole_lots(quantity: Tensor, lot: Tensor | None) -> Tensor:
    """Round towards zero."""
    return quantity if lot is None else (quantity / lot * LOT_NUDGE).trunc() * lot


def ration(wanted: Tensor, room: Tensor, need: Need, terms: Terms, proportional: bool) -> Tensor:
    """The part of `wanted` (`[B, A]`) whose need fits into `room` (`[B, 1]`)."""
    if terms.largest_first and proportional and not can_look(wanted):
        return _one_by_one(wanted, room, need, terms)
    if terms.largest_first:
        return _largest_first(wanted, room, need, terms, proportional)

    def total(share: Tensor | float) -> Tensor:
        return need(wanted * share).sum(-1, keepdim=True)

    return whole_lots(wanted * _affordable(total, room, proportional), terms.lot)


def _affordable(need: Callable[[Tensor | float], Tensor], room: Tensor, linear: bool) -> Tensor:
    """The largest share in [0, 1] whose need fits, approached from below."""
    full = need(1.0)
    fits = full <= room
    if linear:
        share = room.clamp_min(0) / torch.where(fits | (full <= 0), 1.0, full)
        return torch.where(fits, 1.0, share * (1 - MARGIN))
    # A chord lies above a convex need, so each step along one stays affordable. The first starts
    # just above zero, where minimum fees already apply.
    share = torch.full_like(full, MARGIN)
    possible = need(share) < room
    for _ in range(_REFINEMENTS):
        used = need(share)
        step = (room - used) / torch.where(fits | ~possible, 1.0, full - used)
        share = share + (1 - share) * step.clamp(0, 1 - MARGIN)
    return torch.where(fits, 1.0, torch.where(possible, share * (1 - MARGIN), 0.0))


def _one_by_one(wanted: Tensor, room: Tensor, need: Need, terms: Terms) -> Tensor:
    """`_largest_first` at proportional costs, in a number of steps that is known ahead."""
    rank = wanted.abs().argsort(dim=-1, descending=True, stable=True)
    lots = torch.zeros_like(wanted) if terms.lot is None else terms.lot.expand_as(wanted)
    columns = (each.gather(-1, rank).split(1, -1) for each in (wanted, need(wanted), lots))
    filled = []
    for quantity, full, lot in zip(*columns, strict=True):
        share = _affordable(lambda part, full=full: full * part, room, linear=True)  # type: ignore[misc]
        filled.append(whole_lots(quantity * share, None if terms.lot is None else lot))
        room = room - full * filled[-1] / torch.where(quantity != 0, quantity, 1.0)
    return torch.empty_like(wanted).scatter(-1, rank, torch.cat(filled, -1))


def _largest_first(wanted: Tensor, room: Tensor, need: Need, terms: Terms, linear: bool) -> Tensor:
    """Fill orders from the most units down. A small one may still fit after a large one was cut.

    Each round fills the run of orders that fit, cuts the next, and drops those that the rest of
    the room cannot buy one lot of, so a few rounds do for any number of assets.
    """
    rank = wanted.abs().argsort(dim=-1, descending=True, stable=True)
    filled = torch.zeros_like(wanted)
    smallest = need(wanted.sign() * (MARGIN if terms.lot is None else terms.lot))
    while (wanted := torch.where(smallest <= room, wanted, 0.0)).any():
        needs = need(wanted)
        ahead = torch.empty_like(needs).scatter(-1, rank, needs.gather(-1, rank).cumsum(-1)) - needs
        left = room - ahead
        share = _affordable(lambda part, of=wanted: need(of * part), left, linear)  # type: ignore[misc]
        taken = whole_lots(wanted * share, terms.lot)
        filled = filled + taken
        room = room - need(taken).sum(-1, keepdim=True)
        wanted = torch.where(left < 0, wanted, 0.0)
    return filled
