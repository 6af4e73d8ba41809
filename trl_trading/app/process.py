"""Running our work without depending on torch's global state, or disturbing it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def isolated(seed: int = 0, threads: int = 1, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch, and set its grad mode, dtype and threads; then put back what the caller had."""
    before = torch.get_default_dtype(), torch.get_num_threads()
    gpus = [device] if device is not None and device.type == "cuda" else []
    try:
        torch.set_default_dtype(torch.float32)
        torch.set_num_threads(threads)
        with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(gpus):
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                with torch.cuda.device(gpu):
                    torch.cuda.manual_seed(seed)
            yield
    finally:
        torch.set_default_dtype(before[0])
        torch.set_num_threads(before[1])
