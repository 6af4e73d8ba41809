"""The nearest weights that meet limits on linear exposures, on each weight and on the gross.

With a multiplier for each limit, the nearest weights are
`clip(shrink(wanted - loadings.T @ multipliers, gross multiplier))`. Newton's method finds the few
multipliers, so the cost grows in proportion to the assets.

A general QP solver would be neither batched, nor linear in the assets, nor differentiable.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trl_trading.ledger import jit

# A limit gives way by this times its multiplier. So there is an answer, the nearest possible, also
# where limits repeat each other, or where positions that cannot be traded break one.
_SLACK = 1e-11
_TOLERANCE = 1e-12
_MAX_STEPS, _BISECTIONS = 200, 100
Array = np.ndarray


class Projection(NamedTuple):
    """`[B, A]` weights, and `[B, limits]` multipliers that are 0 for a limit that does not bind."""

    weights: Tensor
    multipliers: Tensor


def project(
    wanted: Tensor, movable: Tensor, loadings: Tensor, limits: Array, bounds: Array, gross: float
) -> Projection:
    """Find the weights nearest to `wanted` whose exposures lie within plus or minus `limits`.

    Gradients pass to `wanted`, with the limits that bind taken as equalities.

    Args:
        wanted: `[B, A]`, float64.
        movable: `[B, A]` bool. The other weights stay, and count towards every limit.
        loadings: `[B or 1, limits, A]`, each weight's part in each exposure.
        bounds: `[2, A]`, the lowest and the highest weight.
    """
    arrays = (np.array(each.numpy(force=True), order="C") for each in (wanted, movable, loadings))
    found, duals = np.empty(wanted.shape), np.zeros((len(wanted), len(limits) + 1))
    is_free = np.zeros(wanted.shape, np.bool_)
    _project(*arrays, np.append(limits, gross), np.array(bounds, float), found, duals, is_free)
    weights, multipliers, free = (
        torch.from_numpy(each).to(wanted.device) for each in (found, duals, is_free)
    )
    if wanted.requires_grad:
        rows = torch.cat([loadings.expand(len(wanted), -1, -1), weights.sign()[:, None]], 1)
        rows = rows * (multipliers != 0).unsqueeze(-1)
        change = (wanted - wanted.detach()) * (free | ~movable)
        own = rows * free[:, None]
        curvature = own @ own.mT + 1e-9 * torch.eye(rows.shape[1]).to(rows)
        shift = own.mT @ torch.linalg.solve(curvature, rows @ change.unsqueeze(-1))
        weights = weights + change - shift.squeeze(-1)
    return Projection(weights, multipliers[:, :-1])


@jit.cached
def _project(
    wanted: Array,
    movable: Array,
    loadings: Array,
    limits: Array,
    bounds: Array,
    weights: Array,
    duals: Array,
    free: Array,
) -> None:
    count, assets = len(limits), wanted.shape[1]
    rows, low, high = np.empty((count, assets)), np.empty(assets), np.empty(assets)
    for account in range(len(wanted)):
        for i in range(assets):
            low[i] = bounds[0, i] if movable[account, i] else wanted[account, i]
            high[i] = bounds[1, i] if movable[account, i] else wanted[account, i]
        for k in range(count - 1):
            for i in range(assets):
                rows[k, i] = loadings[account % len(loadings), k, i]
        own = weights[account], duals[account], free[account]
        _solve(wanted[account], rows, limits, low, high, *own)


@jit.cached
def _solve(
    wanted: Array,
    rows: Array,
    limits: Array,
    low: Array,
    high: Array,
    weights: Array,
    duals: Array,
    free: Array,
) -> None:
    """Maximise one account's dual. The last of `rows` is the gross, and is filled in here."""
    count, assets = rows.shape
    shifted, along = wanted.copy(), np.empty(assets)
    side, excess, step = np.zeros(count), np.zeros(count), np.zeros(count)
    for _ in range(_MAX_STEPS):
        for i in range(assets):
            weights[i] = _weight(shifted[i], duals[-1], low[i], high[i])
            free[i] = low[i] < weights[i] < high[i] and abs(shifted[i]) >= duals[-1]
            rows[-1, i] = np.sign(weights[i])
        worst = 0.0
        for k in range(count):
            exposure = 0.0
            for i in range(assets):
                exposure += rows[k, i] * weights[i]
            is_over = abs(exposure) > limits[k] + _TOLERANCE
            side[k] = np.sign(duals[k]) if duals[k] else np.sign(exposure) * is_over
            excess[k] = exposure - side[k] * limits[k] - _SLACK * duals[k] if side[k] else 0.0
            worst = max(worst, abs(excess[k]))
        if not worst > _TOLERANCE:
            return
        _newton_step(rows, free, duals, side, excess, step)

        # Go along it until the dual stops rising, or a multiplier reaches zero.
        longest, stopped, offset, squares = 1.0, -1, 0.0, 0.0
        along[:] = 0.0
        for k in range(count):
            if step[k] * duals[k] < 0 and -duals[k] / step[k] <= longest:
                longest, stopped = -duals[k] / step[k], k
            offset += step[k] * (side[k] * limits[k] + _SLACK * duals[k])
            squares += _SLACK * step[k] ** 2
            for i in range(assets if k < count - 1 and step[k] else 0):
                along[i] += step[k] * rows[k, i]
        near, far, length, rise = 0.0, longest, longest, 0.0
        for k in range(count):
            rise += step[k] * excess[k]
        for _ in range(_BISECTIONS):
            slope, shrink = -offset - length * squares, duals[-1] + length * step[-1]
            for i in range(assets):
                weight = _weight(shifted[i] - length * along[i], shrink, low[i], high[i])
                slope += along[i] * weight + step[-1] * abs(weight)
            if abs(slope) < 1e-3 * rise or (slope > 0 and length == longest):
                break
            near, far = (length, far) if slope > 0 else (near, length)
            length = (near + far) / 2
        for k in range(count):
            is_zero = k == stopped and length == longest
            duals[k] = 0.0 if is_zero else duals[k] + length * step[k]
        for i in range(assets):
            shifted[i] -= length * along[i]


@jit.cached
def _weight(value: float, shrink: float, low: float, high: float) -> float:
    return min(max(np.sign(value) * max(abs(value) - shrink, 0.0), low), high)


@jit.cached
def _newton_step(
    rows: Array, free: Array, duals: Array, side: Array, excess: Array, step: Array
) -> None:
    """Write the step of the multipliers. One that would start with the wrong sign is left out."""
    count, assets = rows.shape
    curvature, system = np.zeros((count, count)), np.empty((count, count))
    for i in range(assets):
        for k in range(count if free[i] else 0):
            for j in range(count if side[k] and rows[k, i] else 0):
                curvature[k, j] += rows[k, i] * rows[j, i]
    while True:
        for k in range(count):
            step[k] = excess[k] if side[k] else 0.0
            for j in range(count):
                system[k, j] = (curvature[k, j] if side[k] and side[j] else 0.0) + _SLACK * (k == j)
        # Gauss-Jordan elimination needs no pivoting here, and compiles far faster than LAPACK.
        for k in range(count):
            for j in range(count):
                if j != k and system[j, k]:
                    factor = system[j, k] / system[k, k]
                    step[j] -= factor * step[k]
                    for m in range(k, count):
                        system[j, m] -= factor * system[k, m]
        is_settled = True
        for k in range(count):
            step[k] /= system[k, k]
            if not duals[k] and step[k] * side[k] < 0:
                side[k], is_settled = 0.0, False
        if is_settled:
            return
