"""Whether data is fit to decide on."""

import logging

import numpy as np
import pandas as pd
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from trl_trading import keys
from trl_trading.data import Bars, clock
from trl_trading.envs.wrapping import pipeline, trading_env
from trl_trading.errors import UserError
from trl_trading.transforms import Columns, MarketFeature, Normalize

log = logging.getLogger(__name__)


def check_history(env: EnvBase, row: int, trained_from: pd.Timestamp) -> None:
    """Refuse to decide on `row` with less history than a back-test would have had."""
    base = trading_env(env)
    needs = {"The pipeline": int(base.plan.starts[0]) + 1}
    if base.bars.times[0] > trained_from:
        features = [each for each in pipeline(env) if isinstance(each, MarketFeature)]
        if unknown := [each.name for each in features if not each.known[row]]:
            raise UserError(
                f"The feature {unknown[0]!r} has no value at {base.bars.label(row)}: too short a "
                "history, or an empty column. Use data that starts earlier and has it."
            )
        needs |= {f"The feature {f.name!r}": f.lookback + (f.window or 1) - 1 for f in features}
    who, most = max(needs.items(), key=lambda item: item[1])
    if most > row + 1:
        raise UserError(
            f"Too short a history: there are {row + 1} bars up to {base.bars.label(row)}. {who} "
            f"needs {most}. Use data that starts earlier."
        )


def warn_if_stale(bars: Bars) -> None:
    """Stale is older than a day, and half as old again as the longest recent gap."""
    gap = pd.Timedelta(np.diff(bars.times[-1000:]).max()) if len(bars) > 1 else bars.bar_size
    age = pd.Timestamp.now("UTC").tz_localize(None) - bars.closed_at[-1]
    if age > max(1.5 * gap, clock.DAY):
        log.warning(
            f"The data is stale: its newest bar, {bars.label(-1)}, is {age / clock.DAY:,.0f} days "
            "old. Download newer bars."
        )


def warn_if_lapsed(env: EnvBase) -> None:
    """Name the columns that have been empty for longer than ever before."""
    bars = trading_env(env).bars
    columns = [name for each in pipeline(env) if isinstance(each, Columns) for name in each.names]
    for name in columns:
        filled = np.flatnonzero(~np.isnan(bars.array(name)).all(1))
        if len(filled) > 1 and len(bars) - filled[-1] > np.diff(filled).max():
            log.warning(f"{name} is empty after {bars.label(filled[-1])}, so that value is used.")


def warn_if_strange(env: EnvBase, step: TensorDictBase) -> None:
    """Name the features whose newest value `Normalize` had to clip."""
    assets, transforms, found = np.array(trading_env(env).bars.assets), pipeline(env), []
    clip = next((each.clip for each in transforms if isinstance(each, Normalize)), np.inf)
    for each in (t for t in transforms if isinstance(t, MarketFeature) and t.standardized):
        values = each.gather(step[keys.BAR])[0].numpy(force=True)
        far = (np.abs(values[:, -1] if each.window else values) >= np.float32(clip)).any(-1)
        if far.any():
            found.append(f"{each.name} of {', '.join(assets[far][:5])}" if far.ndim else each.name)
    if found:
        log.warning(
            f"The data is far outside what the policy was trained on: {'; '.join(found)} "
            f"(over {clip:g} deviations from the mean). Check the newest bar."
        )
