"""Sharing a process with the caller: torch's global state, and signals."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from trl_trading.errors import Stopped, UserError
from trl_trading.limits import require_memory
from trl_trading.training import randomness

_CPU = torch.device("cpu")
_MOST_THREADS = 1024
_BYTES_PER_THREAD = 8_000_000  # the usual size of a stack


@contextmanager
def isolated(seed: int = 0, threads: int = 1, device: torch.device = _CPU) -> Iterator[None]:
    """Set the seeds, and torch's grad mode, dtype and threads; then put back the caller's."""
    if threads > _MOST_THREADS:
        raise UserError(
            f"threads={threads} is above the limit of {_MOST_THREADS:,}. Give at most the number "
            "of cores."
        )
    require_memory(threads * _BYTES_PER_THREAD, f"threads={threads}", "Lower it.")
    dtype, count = torch.get_default_dtype(), torch.get_num_threads()
    generators = randomness.get_state(device)
    try:
        torch.set_default_dtype(torch.float32)
        torch.set_num_threads(threads)
        randomness.seed(seed, device)
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.set_default_dtype(dtype)
        torch.set_num_threads(count)
        randomness.set_state(generators, device)


class Signals:
    """Turns Ctrl-C and SIGTERM into `Stopped`, which can be put off to a safe moment.

    Attributes:
        wait: put off the first signal, until `raise_pending`. A second one stops at once.
        pending: the number of the signal that has been put off.
    """

    def __init__(self, advice: str) -> None:
        self.advice, self.wait, self.pending = advice, False, 0

    def __enter__(self) -> "Signals":
        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
        self._before = {n: signal.signal(n, self._receive) for n in numbers if not _is_submitits(n)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def raise_pending(self) -> None:
        if self.pending:
            raise Stopped(self.advice, self.pending)

    def _receive(self, number: int, _: object) -> None:
        if self.pending or not self.wait:
            raise Stopped(self.advice, number)
        self.pending = number


def _is_submitits(number: int) -> bool:
    """submitit lets the SIGTERM of a pre-emption pass, so that the job lives to be requeued."""
    return getattr(signal.getsignal(number), "__module__", "").startswith("submitit.")
