"""Constant weights, and several strategies as one book."""

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field

from trl_trading.data import Bars
from trl_trading.envs import AccountConfig
from trl_trading.envs.account import per_asset
from trl_trading.errors import OptionError, UserError
from trl_trading.strategies.base import Strategy, as_strategy
from trl_trading.utils.options import checked

_IN_PERCENT = 20  # weights that add up to this were meant as percentages


@checked
class Fixed(Strategy):
    """Constant weights by asset, to which the account goes back at each of its decisions.

    Assets that are not named are not held. It starts once all that are named have a price.
    """

    def __init__(self, weights: dict[str, float] | None = None) -> None:
        if not weights:
            raise UserError(
                "strategy=fixed needs weights, as in 'strategy.weights={SPY:0.6,AGG:0.4}'. To use "
                "it as a baseline or a part, `train` it into a folder, and name that."
            )
        self.given = weights

    def check(self, account: AccountConfig) -> None:
        if (gross := sum(map(abs, self.given.values()))) > account.leverage + 1e-9:
            raise UserError(
                f"strategy.weights add up to {gross:g} times the equity. Write fractions, such as "
                f"0.6 for 60%, or raise env.leverage from {account.leverage:g}."
            )
        if min(self.given.values()) < 0 and not account.short:
            raise UserError("strategy.weights has a short position. Set env.short=true.")

    def weights(self, bars: Bars) -> pd.DataFrame:
        try:
            row = np.array(per_asset("weights", self.given, bars, 0.0))
        except OptionError as error:
            raise UserError(f"strategy.{error}") from None
        is_listed = np.asarray(np.maximum.accumulate(bars.priced)[:, row != 0].all(1))
        return pd.DataFrame(np.tile(row, (is_listed.sum(), 1)), bars.times[is_listed], bars.assets)


@checked
class Blend(Strategy):
    """The weighted sum of several strategies' weights, traded as one book, so that orders net.

    It starts once every part has given weights.

    Args:
        parts: strategies. In a config: their names, functions such as mine.rule, or run folders.
        weights: each part's share of the equity; null gives equal shares.
    """

    def __init__(
        self,
        parts: Annotated[tuple[Any, ...], Field(min_length=1)] | None = None,
        weights: tuple[float, ...] | None = None,
    ) -> None:
        if not parts:
            raise UserError(
                "strategy=blend needs parts, as in 'strategy.parts=[trend,runs/first]'. To use it "
                "as a baseline or a part, `train` it into a folder, and name that."
            )
        self.members = [as_strategy(part) for part in parts]
        self.shares = weights or (1 / len(parts),) * len(parts)
        if len(self.shares) != len(parts) or not 0 < sum(map(abs, self.shares)) < _IN_PERCENT:
            problem = f" should have a fraction for each of the {len(parts)} parts, such as 0.5."
            raise OptionError("weights", problem)
        self.record = reduce(or_, (part.record for part in self.members))

    @property
    def learns(self) -> bool:
        return any(part.learns for part in self.members)

    def parts(self) -> Sequence[Strategy]:
        return [leaf for part in self.members for leaf in part.parts()]

    def digest(self) -> str:
        return "".join(part.digest() for part in self.members)

    def fit(self, bars: Bars) -> None:
        self.members = [part.fitted(bars) for part in self.members]

    def weights(self, bars: Bars) -> pd.DataFrame:
        # No part is told where the account starts, so that one that resumes gets the same weights.
        latest, is_new = np.swapaxes([part.allocation(bars) for part in self.members], 0, 1)
        has_begun = (~np.isnan(latest)).any(2).all(0)
        is_known = has_begun[:, None] & ~np.isnan(latest).all(0)
        total = np.tensordot(self.shares, np.nan_to_num(latest), 1)
        is_due = is_new.any(0) | np.diff(has_begun, prepend=False)[:, None]
        return pd.DataFrame(total, bars.times, list(bars.assets)).where(is_known & is_due)
