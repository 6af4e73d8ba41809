"""Refusing a size before it is allocated. `docs/runs.md` states the limits."""

import psutil

from trl_trading.errors import UserError

_UNITS = ("bytes", "kB", "MB", "GB", "TB", "PB")


def memory() -> int:
    """The bytes of memory that this process could have: the machine's, or its own lower limit."""
    total = int(psutil.virtual_memory().total)
    if not hasattr(psutil, "RLIMIT_AS"):  # macOS and Windows have no such limits
        return total
    caps = (psutil.Process().rlimit(kind)[0] for kind in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA))
    return min([total, *(cap for cap in caps if cap > 0)])


def require_memory(size: float, what: str, remedy: str) -> None:
    """Raise a `UserError` if `what` needs an estimated `size` in bytes that cannot be had."""
    if size > (limit := memory()):
        raise UserError(
            f"{what} would need about {as_bytes(size)}, and the limit is this machine's "
            f"{as_bytes(limit)} of memory. {remedy}"
        )


def as_bytes(size: float) -> str:
    """A size such as "18 GB"."""
    power = min(max(len(str(int(size))) - 1, 0) // 3, len(_UNITS) - 1)
    scaled = size / 1000**power
    return f"{scaled:,.{int(scaled < 10)}f} {_UNITS[power]}"
