"""Finding look-ahead in numbers that came from elsewhere, by how well they predict."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torchrl.envs import Transform

from trl_trading.data import Bars
from trl_trading.data.bars import ADJUSTMENT
from trl_trading.envs.wrapping import is_shipped
from trl_trading.evaluation.audit import Finding
from trl_trading.transforms import Columns, MarketFeature

_NOTE, _LEAK = 0.2, 0.6
_STANDARD_ERRORS = 3.3  # chance gets this far once in a thousand times


def check_foresight(bars: Bars, transforms: Sequence[Transform]) -> list[Finding]:
    """Correlate feature columns, and users' own market features, with the next return.

    Altering the bars cannot show what went into those before they reached us. `transforms` are
    those of an env on `bars`.
    """
    close = bars.array("close")
    coming = close[1:] / close[:-1] - 1
    findings = []
    for name, values, others in _series(bars, transforms):
        direct = _correlation(values[:-1], coming)
        strongest = max([direct, *(_correlation(each[:-1], coming) for each in others)], key=abs)
        if abs(strongest) > _LEAK:
            message = (
                f"{name} leaks: it gives the next bar's return with a correlation of "
                f"{strongest:+.2f}. Shift it so that each row holds only what was known then."
            )
            findings.append(Finding("leak", message))
        elif abs(direct) > _NOTE:
            message = (
                f"{name} has a correlation of {direct:+.2f} with the next bar's return, which real "
                "signals seldom have. Check that each row holds only what was known then."
            )
            findings.append(Finding("note", message))
    return findings


def _series(
    bars: Bars, transforms: Sequence[Transform]
) -> Iterator[tuple[str, np.ndarray, list[np.ndarray]]]:
    """A name, `[time, asset]` values, and other readings of them."""
    close = bars.array("close")
    raw = close / bars.array(ADJUSTMENT) if ADJUSTMENT in bars else close
    for each in transforms:
        if isinstance(each, Columns):
            for name in each.names:
                # Tomorrow's price says nothing of tomorrow's return until it is set beside today's.
                values = bars.array(name)
                yield f"The column {name!r}", values, [values / close, values / raw]
        elif isinstance(each, MarketFeature) and not is_shipped(each):
            rows = torch.arange(len(bars), device=each.env.device).split(4096)
            parts = (each.gather(part) for part in rows)
            table = torch.cat([p[:, :, -1] if each.window else p for p in parts]).numpy(force=True)
            for column in np.moveaxis(table, -1, 0):
                yield f"The feature {each.name!r}", column.reshape(len(bars), -1), []


def _correlation(values: np.ndarray, returns: np.ndarray) -> float:
    """Pooled over assets; 0 where chance could explain it."""
    values = np.broadcast_to(values, returns.shape)
    known = np.isfinite(values) & np.isfinite(returns)
    times = int(known.any(1).sum())  # assets move together, so only times count as independent
    if times < 5 or not (np.ptp(values[known]) and np.ptp(returns[known])):
        return 0.0
    correlation = float(np.corrcoef(values[known], returns[known])[0, 1])
    score = math.atanh(min(abs(correlation), 1 - 1e-15)) * math.sqrt(times - 3)
    return correlation if score > _STANDARD_ERRORS else 0.0
