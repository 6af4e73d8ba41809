"""Compiling the ledger with Numba, and caching the machine code."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numba import config, njit, typeof, types
from numba.core import event

from trl_trading.ledger import numpy_lanes
from trl_trading.ledger.lanes import records_type
from trl_trading.utils import progress

# The kernel allocates nothing, so it needs no reference counts, which would triple its time.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_SOURCES = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
_VERSION = hashlib.sha256(_SOURCES).hexdigest()[:12]
_notices: dict[Any, str] = {}
_functions: dict[Any, Callable[..., Any]] = {}


def compiled(function: Callable[..., Any]) -> Any:
    """Compile a function that only other compiled functions call."""
    return njit(function, no_cpython_wrapper=True, **_OPTIONS)


def inlined(function: Callable[..., Any]) -> Any:
    """Like `compiled`, for a function that must not cost a call."""
    return njit(function, no_cpython_wrapper=True, forceinline=True, **_OPTIONS)


def expanded(function: Callable[..., Any]) -> Any:
    """Like `inlined`, for a large function with one caller. It is not compiled on its own too."""
    return njit(function, inline="always", **_OPTIONS)


def cached(function: Callable[..., Any]) -> Any:
    """Compile a small function outside the kernel, which may allocate. It is cached on disk."""
    try:
        return njit(function, cache=True, error_model="numpy")
    except RuntimeError:  # no folder can be written
        return njit(function, error_model="numpy")


def entry_point(what: str) -> Callable[[Callable[..., Any]], Any]:
    """Compile a function that Python calls. It is cached on disk, and releases the GIL."""

    def decorate(function: Callable[..., Any]) -> Any:
        # Numba names the cache after the function, and would miss a change in another file.
        function.__qualname__ += f"_{_VERSION}"
        try:
            dispatcher = njit(function, cache=True, nogil=True, **_OPTIONS)
            _notices[dispatcher] = f"Compiling {what}. This happens once, and takes some seconds."
        except RuntimeError:  # neither the package's folder nor the home folder can be written
            dispatcher = njit(function, nogil=True, **_OPTIONS)
            _notices[dispatcher] = f"Compiling {what}. Set NUMBA_CACHE_DIR to keep the result."
        return dispatcher

    return decorate


def call(dispatcher: Any, *arguments: Any) -> Any:
    """Call an entry point, always with C-contiguous arrays of the types of its first call.

    Numba's own dispatch would inspect each argument, which takes longer than a small step.
    """
    if (function := _functions.get(dispatcher)) is None:
        if config.DISABLE_JIT:
            with np.errstate(all="ignore"):
                return dispatcher(*map(numpy_lanes.as_argument, arguments))
        function = _functions[dispatcher] = dispatcher.compile(tuple(map(_type_of, arguments)))
    return function(*arguments)


def _type_of(value: Any) -> Any:
    if isinstance(value, tuple):
        return types.BaseTuple.from_types(list(map(_type_of, value)), type(value))
    has_lanes = isinstance(value, np.ndarray) and value.dtype.names
    return records_type(value) if has_lanes else typeof(value)


class _Listener(event.Listener):
    """Says what is being compiled, and meanwhile turns off Numba's costlier optimisations.

    On code that is vectorised already, they gain nothing and take twice as long. Numba has no such
    options for one function, but it holds a lock from the start of a compilation to its end.
    """

    def __init__(self) -> None:
        self._outer: list[tuple[int, int]] = []

    def on_start(self, started: Any) -> None:
        if notice := _notices.get(started.data["dispatcher"]):
            progress.say(notice)
            self._outer.append((config.OPT, config.LOOP_VECTORIZE))
            config.OPT, config.LOOP_VECTORIZE = min(config.OPT, 1), 0

    def on_end(self, ended: Any) -> None:
        if ended.data["dispatcher"] in _notices:
            config.OPT, config.LOOP_VECTORIZE = self._outer.pop()


event.register("numba:compile", _Listener())
