"""Process-wide state: seeds, torch's settings, signals, and a worker's parent."""

import os
import random
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import psutil
import torch
from threadpoolctl import threadpool_limits

from trl_trading.errors import Stopped, UserError
from trl_trading.utils.limits import require_memory

_CPU = torch.device("cpu")
_MAX_THREADS = 1024
_BYTES_PER_THREAD = 8_000_000  # the usual size of a stack


def get_rng_state(device: torch.device) -> dict[str, Any]:
    kind, numbers, *rest = np.random.get_state()
    return {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        "numpy": (kind, np.asarray(numbers).tolist(), *rest),
        "python": random.getstate(),
    }


def set_rng_state(state: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(state["torch"])
    if device.type == "cuda" and state["cuda"] is not None:
        torch.cuda.set_rng_state(state["cuda"], device)
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])


def seed_everything(value: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(value)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(value)
    np.random.seed(value % 2**32)
    random.seed(value)


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed every generator within the context, and restore the caller's on exit."""
    generators = get_rng_state(device := device or _CPU)
    try:
        seed_everything(seed, device)
        yield
    finally:
        set_rng_state(generators, device)


@contextmanager
def isolated(seed: int = 0, threads: int = 1, device: torch.device = _CPU) -> Iterator[None]:
    """Set the seeds and torch's grad mode, dtype and threads; restore the caller's on exit."""
    if threads > _MAX_THREADS:
        raise UserError(
            f"threads={threads} is above the limit of {_MAX_THREADS:,}. Give at most the number "
            "of cores."
        )
    require_memory(threads * _BYTES_PER_THREAD, f"threads={threads}", "Lower it.")
    dtype, count = torch.get_default_dtype(), torch.get_num_threads()
    try:
        torch.set_default_dtype(torch.float32)
        torch.set_num_threads(threads)
        with (
            seeded(seed, device),
            torch.inference_mode(False),
            torch.enable_grad(),
            threadpool_limits(threads, "blas"),
        ):
            yield
    finally:
        torch.set_default_dtype(dtype)
        torch.set_num_threads(count)


class SignalHandler:
    """Turns Ctrl-C and SIGTERM into `Stopped`, which can be deferred to a safe moment.

    Attributes:
        wait: defer the first signal until `raise_pending`. A second one stops at once.
        pending: the number of the deferred signal, or 0.
    """

    def __init__(self, advice: str) -> None:
        self.advice, self.wait, self.pending = advice, False, 0

    def __enter__(self) -> "SignalHandler":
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
    """Whether submitit handles this signal.

    submitit ignores the SIGTERM of a pre-emption, so that the job survives to be requeued.
    """
    return getattr(signal.getsignal(number), "__module__", "").startswith("submitit.")


def exit_with_parent(parent: int) -> None:
    """Start a thread that ends this process as soon as the process `parent` has gone."""

    def watch() -> None:
        # Not `os.getppid`, which on Windows still returns a parent that has died.
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(parent)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
