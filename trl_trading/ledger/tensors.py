"""The ledger as torch sees it: tensors in, tensors out, and gradients through the kernel.

The kernel runs on the host. Tensors on another device are copied to it and back.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, cached_property, lru_cache, partial
from itertools import pairwise
from os import getpid
from threading import get_ident
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from trl_trading.errors import UserError
from trl_trading.ledger import jit, kernel, lanes, types
from trl_trading.ledger.types import (
    ACCOUNT,
    ASSET,
    FILL_COLUMNS,
    Array,
    GradientArrays,
    HistoryArrays,
    Kind,
    MarketTables,
    Recorders,
    State,
    TargetArrays,
    Targets,
)

_POSITIONS_PER_THREAD = 40_000  # with fewer, waking a thread costs more than it saves
_NO_EXITS, _ZERO = np.empty((0, 0, 0)), np.zeros((1, 1, 1))
_KINDS = [np.full((1, 1, 1), kind, np.int8) for kind in Kind]
_OFF = Recorders(np.empty((0, len(FILL_COLUMNS))), np.empty(0, ACCOUNT), np.empty((0, 0), ASSET))


class History(NamedTuple):
    """What a run did. Its first close is the one that it started from.

    Attributes:
        arrays: the accounts at each close.
        fills: a row of `FILL_COLUMNS` for each fill and each dropped order, if it was recorded.
        differentiable: `totals` and `holdings` of the arrays, as tensors that carry a gradient.
    """

    arrays: HistoryArrays
    fills: Array
    device: torch.device
    differentiable: tuple[Tensor, ...] = ()

    @property
    def bar(self) -> Tensor:
        """`[closes, B]`."""
        steps = np.arange(self.arrays.totals.shape[1])
        return torch.from_numpy(self.arrays.bar.T + steps[:, None]).to(self.device)

    @property
    def cash(self) -> Tensor:
        """`[closes, B, 1]`."""
        return self._tensor(0, self.arrays.totals[types.CASH])

    @property
    def equity(self) -> Tensor:
        """`[closes, B, 1]`."""
        return self._tensor(1, self.arrays.totals[types.EQUITY])

    @property
    def position(self) -> Tensor:
        """`[closes, B, A]`."""
        return self._tensor(2, self.arrays.holdings[types.POSITION])

    def first_halt(self) -> int | None:
        """Return the first close at which any account has ended."""
        closes = np.flatnonzero(self.arrays.totals[types.HALTED].any((1, 2)))
        return int(closes[0]) if len(closes) else None

    def _tensor(self, index: int, array: Array) -> Tensor:
        if self.differentiable:
            return self.differentiable[index]
        return torch.from_numpy(array).to(self.device)


class _Scratch:
    """The kernel's working memory."""

    def __init__(self, assets: int) -> None:
        self.records = lanes.records(ACCOUNT, 1), lanes.records(ASSET, assets)

    @cached_property
    def tape(self) -> Recorders:
        events, assets = types.MAX_EVENTS, len(self.records[1])
        return Recorders(
            _OFF.fills, lanes.records(ACCOUNT, events), lanes.records(ASSET, events, assets)
        )


class Ledger:
    """A market and an account's settings. It holds no account: states go in and come out.

    Args:
        settings: values for fields of `ACCOUNT`.
        asset_settings: a value for each asset, for fields of `ASSET`.
    """

    def __init__(
        self, market: MarketTables, settings: Mapping[str, Any], asset_settings: Mapping[str, Any]
    ) -> None:
        self.market, self.settings, self.asset_settings = market, settings, asset_settings
        self._idle: list[_Scratch] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle": []}

    def step(self, state: State, targets: Targets, record: bool = False) -> tuple[State, History]:
        """Take one decision, `[B, A]`, and move the accounts to the next close."""
        return self.run(state, targets, 1, 1, record)

    def run(
        self, state: State, targets: Targets, bars: int, every: int = 1, record: bool = False
    ) -> tuple[State, History]:
        """Move the accounts on by `bars`, with the next of the targets on `every` bar.

        Args:
            record: keep the fills.
        """
        is_settled = self.settings["futures"]
        state = _as_bought(state) if is_settled else state
        history = _history(state, bars)
        arrays = _target_arrays(targets, state, -(-bars // every), every)
        self._check_bars(history, bars)
        fills = self._forward(arrays, history, record)
        totals, holdings = history.totals[:, bars], history.holdings[:, bars]
        floats = [
            totals[types.CASH],
            totals[types.EQUITY],
            totals[types.PEAK],
            *holdings[: types.STOPPED_AT],
        ]
        others = [history.bar[:, 0] + bars, history.last_price, history.last_tradable]
        others.append(totals[types.HALTED].astype(np.int64))
        if state.entry is not None:
            others.append(holdings[types.STOPPED_AT].astype(np.int64))
        device, path = state.cash.device, ()
        before = (state.cash, state.equity, state.peak, state.position, *state.levels)
        inputs = (*before, targets.value, targets.stop, targets.take)
        if _needs_gradient(inputs) and not self.settings["has_limits"]:  # whose fills have none
            paths = [*history.totals[: types.PEAK], history.holdings[types.POSITION]]
            backward = partial(self._backward, arrays, history)
            results = _Differentiable.apply([*paths, *floats], backward, *inputs)
            path, tensors = results[:3], results[3:]
        else:
            tensors = _tensors(floats, device)
        cash, equity, peak, position, *levels = tensors
        bar, price, tradable, halted, *stopped_at = _tensors(others, device)
        cash = equity.clone() if is_settled else cash
        books = (cash, position, price, tradable, equity, state.initial, peak, halted)
        after = State(bar, state.end, *books, *levels, *stopped_at)
        return after, History(history, fills, device, path)

    def _check_bars(self, history: HistoryArrays, bars: int) -> None:
        """Raise unless the kernel, which checks no index, stays within the market's tables."""
        rows, assets = self.market.close.shape
        unsigned = history.bar.view(np.uint64)
        if unsigned.item(unsigned.argmax()) + bars >= rows or history.price.shape[1] != assets:
            raise UserError("The accounts do not lie within the bars. Reset the env.")

    def _scratch(self) -> _Scratch:
        """Return working memory that no other thread has. Put it into `_idle` after use."""
        with suppress(IndexError):
            return self._idle.pop()
        scratch, settings = _Scratch(self.market.close.shape[1]), self.settings
        account, assets = scratch.records
        assets["volume"] = np.inf
        for records, values in (account, settings), (assets, self.asset_settings):
            for name, value in values.items():
                records[name].T[:] = value
        assets["lot_units"].T[:], account["has_lots"] = assets["lot"], assets["lot"].any()
        nonlinear = account["nonlinear"] = settings["min_fee"] or settings["impact"]
        # A spread is below 1, so only at such a fee can a sale cost more than it brings.
        is_dear = assets["sell_fee"].max() > 0.5
        has_minimum = settings["min_trade"] or settings["no_trade_band"]
        account["limits_size"] = nonlinear or is_dear or has_minimum or len(self.market.volume)
        return scratch

    def _forward(self, targets: TargetArrays, history: HistoryArrays, record: bool) -> Array:
        steps = (0, history.totals.shape[1] - 1)

        def call(log: Recorders, numbers: tuple[int, int]) -> int:
            scratch, inputs = self._scratch(), (self.market, targets, history, log)
            count = jit.call(kernel.run, *scratch.records, *inputs, numbers, steps)
            self._idle.append(scratch)
            return count

        if not record:
            _over_accounts(partial(call, _OFF), history)
            return _OFF.fills
        # Usually each order gives one row. If there are more, the second call has room for all.
        is_sparse = targets.kind.size == targets.value.size
        count = np.count_nonzero(targets.kind) if is_sparse else targets.value.size
        count += history.price.size
        while True:
            fills = np.empty((count, len(FILL_COLUMNS)))
            count = call(_OFF._replace(fills=fills), (0, len(history.bar)))
            if count <= len(fills):
                return fills[:count]

    def _backward(
        self, targets: TargetArrays, history: HistoryArrays, given: Sequence[Array | None]
    ) -> list[Array | None]:
        out = _blank_gradients(targets, history)
        paths = [*out.totals[: types.PEAK], out.holdings[types.POSITION]]
        ends = [*out.totals[:, -1], *out.holdings[:, -1]]
        for place, derivative in zip([*paths, *ends], given, strict=True):
            if derivative is not None:
                place += derivative

        def call(numbers: tuple[int, int]) -> None:
            scratch, inputs = self._scratch(), (self.market, targets, history)
            arguments = (*scratch.records, *inputs, scratch.tape, out, numbers)
            if not jit.call(kernel.run_backward, *arguments):
                raise RuntimeError("A bar has more events than the tape holds. Raise MAX_EVENTS.")
            self._idle.append(scratch)

        _over_accounts(call, history)
        no_stops = [None] * (types.STOPPED_AT - len(out.holdings))
        return [*out.totals[:, 0], *out.holdings[:, 0], *no_stops, *out.targets, *no_stops[1:]]


class Stepper:
    """Moves copies of accounts on by `every` bars at a time, in place, and records nothing.

    Attributes:
        state: the accounts. Each step writes into the same tensors.
    """

    def __init__(self, ledger: Ledger, state: State, every: int) -> None:
        self._ledger, self._every, state = ledger, every, state.map(Tensor.clone)
        self._history = history = _history(state, every)
        history.totals[:, every] = history.totals[:, 0]  # the kernel leaves out what never changes
        if ledger.settings["futures"]:
            history.totals[types.CASH, 0] = _as_bought(state).cash.numpy()
        rows = [
            types.EQUITY if ledger.settings["futures"] else types.CASH,
            types.EQUITY,
            types.PEAK,
        ]
        totals, holdings = (torch.from_numpy(each[:, 0]) for each in history[-2:])
        names = ("cash", "equity", "peak", "position", "entry", "stop", "take")
        views = dict(zip(names, [*(totals[row] for row in rows), *holdings], strict=False))
        self.state = state._replace(**views)
        self._carried = [
            *((each[:, 0], each[:, every]) for each in (history.totals, history.holdings)),
            (history.price, history.last_price),
            (history.tradable, history.last_tradable),
            (state.halted.numpy(), history.totals[types.HALTED, every]),
        ]
        if state.stopped_at is not None:
            self._carried.append((state.stopped_at.numpy(), history.holdings[-1, every]))

    def stepping(self, targets: Targets) -> Callable[[], None]:
        """Return a function that places whatever these tensors hold by then, and moves on."""
        ledger, history, every = self._ledger, self._history, self._every
        arrays = _target_arrays(targets, self.state, 1, every)
        inputs = (*ledger._scratch().records, ledger.market, arrays, history, _OFF)
        ranges, bar = ((0, len(history.bar)), (0, every)), history.bar

        def step() -> None:
            jit.call(kernel.run, *inputs, *ranges)
            for start, end in self._carried:
                start[...] = end
            np.add(bar, every, out=bar)

        return step


def _as_bought(state: State) -> State:
    """Return an account of futures as the kernel books it: as if it had paid for its contracts."""
    return state._replace(cash=state.equity - (state.position * state.price).sum(-1, keepdim=True))


def size_orders(targets: Targets, state: State) -> tuple[Tensor, Tensor]:
    """Return the `[B, A]` units that one decision's targets order, and the reason of each."""
    state = state._replace(entry=None)
    history, arrays = _history(state, 0), _target_arrays(targets, state)
    assets, out = state.position.shape[1], np.empty((2, *history.price.shape))
    jit.call(kernel.size, *_sizing_scratch(assets, get_ident()).records, arrays, history, out)
    quantity, reason = _tensors([out[0], out[1].astype(np.int64)], state.cash.device)

    def backward(given: Sequence[Array]) -> list[Array]:
        found, d_quantity = _blank_gradients(arrays, history), np.array(given[0], order="C")
        records = _sizing_scratch(assets, get_ident()).records
        jit.call(kernel.size_gradient, *records, arrays, history, d_quantity, found)
        return [
            found.totals[types.EQUITY, 0],
            found.holdings[types.POSITION, 0],
            found.targets[types.D_VALUE],
        ]

    if _needs_gradient(inputs := (state.equity, state.position, targets.value)):
        (quantity,) = _Differentiable.apply([out[0]], backward, *inputs)
    return quantity, reason


@lru_cache(maxsize=8)
def _sizing_scratch(assets: int, thread: int) -> _Scratch:
    return _Scratch(assets)


class _Differentiable(Function):
    """Gives the kernel's results a place in the graph, with the kernel's own backward pass."""

    @staticmethod
    def forward(ctx: Any, results: list[Array], backward: Any, *inputs: Any) -> tuple[Tensor, ...]:
        ctx.kernel_backward = backward
        ctx.forms = [None if each is None else (each.shape, each.dtype) for each in inputs]
        ctx.device = inputs[0].device
        ctx.set_materialize_grads(False)
        return tuple(_tensors(results, ctx.device))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        found = ctx.kernel_backward([None if g is None else g.numpy(force=True) for g in given])
        derivatives = [
            torch.from_numpy(array)
            .sum_to_size(_padded(form[0], array.ndim))
            .view(form[0])
            .to(ctx.device, form[1])
            if needed and array is not None
            else None
            for array, form, needed in zip(found, ctx.forms, ctx.needs_input_grad[2:], strict=True)
        ]
        return (None, None, *derivatives)


def _padded(shape: Sequence[int], axes: int) -> tuple[int, ...]:
    return (1,) * (axes - len(shape)) + tuple(shape)


def _needs_gradient(inputs: Sequence[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)


def _tensors(arrays: Sequence[Array], device: torch.device) -> list[Tensor]:
    tensors = list(map(torch.from_numpy, arrays))
    return tensors if device.type == "cpu" else [each.to(device) for each in tensors]


def _history(state: State, bars: int) -> HistoryArrays:
    """Return arrays for `bars` more closes, with `state` as the first."""
    accounts, assets = state.position.shape
    held: Any = (
        (state.position,)
        if state.entry is None
        else (state.position, *state.levels, state.stopped_at)
    )
    totals = np.empty((types.TOTALS, bars + 1, accounts, 1))
    first = totals[:, 0]
    holdings = np.empty((len(held), bars + 1, accounts, assets))
    for row, tensor in enumerate(
        (state.cash, state.equity, state.peak, state.initial, state.halted)
    ):
        first[row] = tensor.numpy(force=True)
    for row, tensor in enumerate(held):
        holdings[row, 0] = tensor.numpy(force=True)
    price = _array(state.price, np.float64, (accounts, assets))
    tradable = _array(state.tradable, np.bool_, (accounts, assets))
    last = np.empty_like(price), np.empty_like(tradable)
    bar = _array(state.bar, np.int64, (accounts,))[:, None]
    return HistoryArrays(bar, price, tradable, *last, totals, holdings)


def _array(tensor: Tensor, dtype: type, shape: tuple[int, ...]) -> Array:
    """Return the tensor in the one type and layout that the kernel is compiled for."""
    array = tensor.numpy(force=True)
    if array.shape == shape:
        return np.ascontiguousarray(array, dtype)
    if array.shape == shape[1:] and shape[0] == 1:
        return np.ascontiguousarray(array, dtype)[None]
    try:
        return np.array(np.broadcast_to(array, shape), dtype, order="C")
    except ValueError:
        raise UserError(
            f"The orders have shape {list(array.shape)}, but should have a row per account and "
            f"a column per asset: {list(shape[-2:])}. Check the action, and any scheme "
            "or overlay of your own."
        ) from None


def _target_arrays(
    targets: Targets, state: State, decisions: int = 1, every: int = 1
) -> TargetArrays:
    shape, kind, reason = (decisions, *state.position.shape), targets.kind, targets.reason
    stop, take = targets.stop, targets.take
    bounds, is_uniform = targets.bounds, isinstance(kind, Kind)
    if bounds is not None and bounds.shape != (2, shape[2]):
        raise UserError(
            f"The bounds should be for {shape[2]} assets. Prepare the scheme for these."
        )
    return TargetArrays(
        _array(targets.value, np.float64, shape),
        _KINDS[kind] if is_uniform else _array(kind, np.int8, shape),  # type: ignore[arg-type]
        _KINDS[0] if reason is None else _array(reason, np.int8, shape),
        _ZERO if stop is None else _array(stop, np.float64, shape),
        _ZERO if take is None else _array(take, np.float64, shape),
        _ZERO if targets.limit is None else _array(targets.limit, np.float64, shape),
        _NO_EXITS if targets.exits is None else _array(targets.exits, np.float64, shape),
        _ZERO[0] if bounds is None else np.ascontiguousarray(bounds, np.float64),
        math.inf if bounds is None else float(targets.max_gross),
        targets.stakes,
        every,
        targets.retry,
        targets.reopen,
    )


def _blank_gradients(targets: TargetArrays, history: HistoryArrays) -> GradientArrays:
    has_stops = len(history.holdings) > 1
    return GradientArrays(
        np.zeros_like(history.totals[: types.INITIAL]),
        np.zeros_like(history.holdings[: types.STOPPED_AT]),
        np.zeros((3 if has_stops else 1, *targets.value.shape)),
    )


def _over_accounts(call: Callable[[tuple[int, int]], object], history: HistoryArrays) -> None:
    """Call the kernel on consecutive ranges of accounts, on as many threads as torch may use."""
    accounts, work = len(history.bar), history.holdings[0, 1:].size
    threads = min(torch.get_num_threads(), accounts, work // _POSITIONS_PER_THREAD)
    if threads < 2:
        call((0, accounts))
        return
    own, *others = pairwise(accounts * part // threads for part in range(threads + 1))
    futures = [_pool(len(others), getpid()).submit(call, each) for each in others]
    call(own)
    for future in futures:
        future.result()


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """Return a pool for this `process`, since threads do not survive a fork."""
    return ThreadPoolExecutor(threads, "ledger")
