"""Refusing a size before it is allocated. The estimates are incomplete, so a run may still fail."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from trl_trading.errors import UserError

_UNITS = ("bytes", "kB", "MB", "GB", "TB", "PB")
# torch, NumPy and pandas' parser report a failed allocation as a RuntimeError or a ValueError.
_NO_MEMORY = re.compile(
    "out of memory|allocate memory|not enough memory|bad_alloc|array is too big"
    "|size calculation overflowed"
)


def memory() -> int:
    """Return the bytes of memory available at most: the machine's, or a lower process limit."""
    total = int(psutil.virtual_memory().total)
    with suppress(OSError, ValueError):  # a container's limit, or the word "max"
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    if not hasattr(psutil, "RLIMIT_AS"):  # macOS and Windows have no such limits
        return total
    caps = (psutil.Process().rlimit(kind)[0] for kind in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA))
    return min([total, *(cap for cap in caps if cap > 0)])


def require_memory(size: float, what: str, remedy: str) -> None:
    """Raise a `UserError` if `size`, the estimated bytes for `what`, exceeds the memory limit."""
    if size > (limit := memory()):
        raise UserError(
            f"{what} would need about {as_bytes(size)}, and the limit is this machine's "
            f"{as_bytes(limit)} of memory. {remedy}"
        )


@contextmanager
def explained_memory(what: str, remedy: str) -> Iterator[None]:
    """Turn an allocation that fails, though no estimate refused it, into a `UserError`."""
    try:
        yield
    except (MemoryError, RuntimeError, ValueError, OSError) as error:
        reason = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        is_system = isinstance(error, OSError) and error.errno == errno.ENOMEM
        is_library = isinstance(error, RuntimeError | ValueError) and _NO_MEMORY.search(reason)
        if not (isinstance(error, MemoryError) or is_system or is_library):
            raise
        raise UserError(f"{what} ran out of memory ({reason}). {remedy}") from error


def as_bytes(size: float) -> str:
    """Format a size in bytes, such as "18 GB"."""
    power = min(max(len(str(int(size))) - 1, 0) // 3, len(_UNITS) - 1)
    scaled = size / 1000**power
    return f"{scaled:,.{int(scaled < 10)}f} {_UNITS[power]}"
