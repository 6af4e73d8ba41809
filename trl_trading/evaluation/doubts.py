"""The parts of an account's returns that may be artefacts of the prices, and no skill."""

from functools import cached_property

import numpy as np
import pandas as pd
import scipy

from trl_trading import stats
from trl_trading.data.quality import find_suspects
from trl_trading.envs import TradingEnv
from trl_trading.envs.account import per_asset
from trl_trading.envs.blotter import TrackRecord
from trl_trading.evaluation.result import AGENT, DOUBT, MARKET
from trl_trading.ledger import Reason
from trl_trading.stats.metrics import EPSILON, MIN_RETURNS

_CASH_LIKE = 0.03  # an asset with a yearly volatility below this is cash-like
_MATERIAL = 0.25  # the share of alpha from which fair evidence of a bounce is enough
_HISTORY = 1000  # a shorter period borrows earlier bars for its autocovariances
_FALSE_BOUNCES, _FALSE_LEADS = 1e-4, 0.01  # how often chance raises each doubt
_UNMOVED = 0.01  # a price repeats if it moves by less than this share of its usual move
_OFTEN = 0.05  # the share of repeats from which an asset's prices are stale; chance gives 1%
_SMOOTH = 0.35  # no traded price has returns with such an autocorrelation
_FORCED = [each.name.lower() for each in Reason if each >= Reason.STOP_LOSS]


class Doubts:
    """Measures what an account earned from each artefact, as a return in each step.

    Args:
        weights: `[bar, asset]`, its positions at each close, as fractions of equity.
        excess: its `Result.excess`.
    """

    def __init__(
        self, env: TradingEnv, track: TrackRecord, weights: np.ndarray, excess: pd.DataFrame
    ) -> None:
        self.env, self.track, self.weights, self.index = env, track, weights, excess.index
        self.own, self.market = (excess[name].to_numpy() for name in (AGENT, MARKET))
        self.rows, self.steps = track.rows, len(excess)
        rows = slice(max(min(self.rows.start, self.rows.stop - _HISTORY), 0), self.rows.stop)
        close, listed = env.market.close[rows].numpy(force=True), env.market.listed[rows][:-1]
        self.history = (close[1:] / close[:-1] - 1) * listed
        self.close = close[len(close) - self.steps - 1 :]
        self.returns, self.listed = (e[len(e) - self.steps :] for e in (self.history, listed))

    def table(self) -> pd.DataFrame:
        """Return a column for each doubt that the prices raise, to join to `Result.excess`."""
        if self.steps < MIN_RETURNS:
            return pd.DataFrame(index=self.index)
        found = {
            "suspect bars": self._suspects(),
            "interest": self._interest(),
            "stale prices": self._stale_prices(),
            "smoothed prices": self._smoothed_prices(),
            "closing hours": self._closing_hours(),
            "bounce": self._bounce(),
        }
        return pd.DataFrame({DOUBT + k: v for k, v in found.items() if v.any()}, self.index)

    @cached_property
    def suspect_rows(self) -> np.ndarray:
        """The rows of the bars, after the first of the period, that are probably errors."""
        rows = [np.arange(each.row, each.last + 1) for each in find_suspects(self.env.bars)]
        inside = np.arange(self.rows.start + 1, self.rows.stop)
        return inside[np.isin(inside, np.concatenate([[], *rows]))]

    def _suspects(self) -> np.ndarray:
        """All that the account made on suspect bars, beyond its usual exposure to the market."""
        suspect = np.isin(np.arange(self.steps), self.suspect_rows - self.rows.start - 1)
        beta = 0.0 if suspect.all() else stats.regress(self.own[~suspect], self.market[~suspect])[1]
        return (self.own - beta * self.market) * suspect

    def _interest(self) -> np.ndarray:
        """What cash-like assets earned above the cash rate: all of it if steady, else its mean."""
        if self.env.account.futures:  # whose prices hold no interest
            return np.zeros(self.steps)
        excess = self.returns - self.env.market.interest("cash_rate", self.rows)[:, None]
        mean = self._mean(excess)
        deviation = np.sqrt(self._mean((excess - mean) ** 2))
        is_steady = np.abs(mean) * self.listed.sum(0) ** 0.5 > 3 * deviation
        is_calm = deviation * self.env.bars.bars_per_year_in(self.rows) ** 0.5 < _CASH_LIKE
        interest = np.where(is_steady, excess, mean) * is_calm * self.listed
        return self._active_return(self._held, interest)

    def _stale_prices(self) -> np.ndarray:
        """The gain from fills at a repeated price, and the market risk that such prices hide."""
        if not (stale := self._stale).any():
            return np.zeros(self.steps)
        # An order that fills at a stale price waits for the asset's next new close.
        waiting = self._trades * self._at_stale_price / self.close[:-1]
        gains = _since_last_price(waiting, stale) * np.diff(self.close, axis=0)
        # In the meantime the asset moves with the others, by its beta (Dimson, 1979).
        fresh = self.listed & ~stale
        others = (self.returns * fresh).sum(1, keepdims=True) - self.returns * fresh
        others /= (fresh.sum(1, keepdims=True) - fresh).clip(min=1)
        missed = _since_last_price(others, stale) * fresh
        beta = (missed * self.returns).sum(0) / (missed**2).sum(0).clip(min=EPSILON)
        weights = np.take_along_axis(self.weights, _last_new_price(stale), 0)
        hidden = self._active_return(weights, beta * (missed - others) * self.listed)
        return gains.sum(1) / self._equity + hidden

    def _smoothed_prices(self) -> np.ndarray:
        """All that the account made in assets whose returns repeat, as interpolated ones do."""
        scores = _standardized(_standardized(self.history).clip(-3, 3))
        repeats = (scores[1:] * scores[:-1]).mean(0)
        volatility = self.history.std(0) * self.env.bars.bars_per_year_in(self.rows) ** 0.5
        is_smooth = (repeats > max(_SMOOTH, 5 / len(scores) ** 0.5)) & (volatility > _CASH_LIKE)
        if not is_smooth.any() or self.env.bars.seed is not None:
            return np.zeros(self.steps)
        return self._active_return(self._held, self.returns * is_smooth)

    def _closing_hours(self) -> np.ndarray:
        """The gain from fills at the deciding close, in assets that follow another by a bar.

        Such an asset closes earlier than the other, so the first price to be had is its next close.
        """
        trades = self._trades * (self._at_last_close & ~self._at_stale_price)
        if (count := trades.shape[1]) == 1 or not trades.any() or self.env.bars.seed is not None:
            return np.zeros(self.steps)
        scores = _standardized(_standardized(self.history).clip(-2, 2))
        leads = np.abs(scores[:-1].T @ scores[1:]) / len(scores) ** 0.5  # `[leader, follower]` z
        # A market that trends or reverts as a whole shows in both directions alike.
        follows = (
            (leads > -scipy.special.ndtri(_FALSE_LEADS / count**2)) & (leads > 2 * leads.T)
        ).any(0)
        return (trades * follows * self.returns).sum(1) / self._equity

    def _bounce(self) -> np.ndarray:
        """What the fills would pay more at Roll's (1984) estimate of the bid-ask spread.

        The estimate is noisy, so it takes overwhelming evidence of a bounce, or fair evidence and
        an agent that makes much of its alpha from the reversals.
        """
        own, charged = self.returns - self.returns.mean(0), self._round_trip_costs()
        history = self.history - self.history.mean(0)
        # A bounce ends after one bar. A reversal that goes on for longer is the market's own.
        scaled = _standardized(history)
        lasting = min(np.mean([(scaled[lag:] * scaled[:-lag]).mean() for lag in (2, 3)]), 0.0)
        products = [each[1:] * each[:-1] - lasting * each.var(0) for each in (own, history)]
        covariance = products[0].mean(0)
        unpaid = (2 * np.sqrt((-covariance).clip(min=0)) - charged).clip(min=0)
        suspect = unpaid > EPSILON
        # Test the autocovariance that is left after allowing for the spread already charged.
        scores = [_z(each + charged**2 / 4) for each in products]
        is_clear = np.minimum(*scores) < scipy.special.ndtri(_FALSE_BOUNCES / scores[0].size)
        slope = covariance / np.maximum(own.var(0), EPSILON**2)
        reversals = (slope * (own * self.weights[1:]).mean(0) * suspect).sum()
        alpha = stats.regress(self.own, self.market)[0]
        lives_on_it = alpha > EPSILON and reversals > _MATERIAL * alpha and scores[0].min() < -2
        bounces = is_clear[:-1] | (is_clear[-1] and suspect.mean() > 0.5) | lives_on_it
        traded = self._by_step(self.track.placed["value"])
        return traded @ (unpaid * bounces / 2) / self._equity

    def _round_trip_costs(self) -> np.ndarray:
        """Return `[asset]` round-trip cost rates: fees plus spread, or what was paid if more."""
        account, bars = self.env.account, self.env.bars
        fees = (account.fee, account.fee if account.sell_fee is None else account.sell_fee)
        stated = np.sum([per_asset("fee", each, bars, 0.0) for each in fees], 0)
        if (spread := self.env.market.spread) is not None:
            stated = stated + spread[self.rows].mean(0).numpy(force=True)
        cost, value = (self._by_step(self.track.placed[name]).sum(0) for name in ("cost", "value"))
        return np.maximum(stated, 2 * cost / value.clip(min=EPSILON))

    def _active_return(self, weights: np.ndarray, returns: np.ndarray) -> np.ndarray:
        """What `[step, asset]` returns add to the account, beyond its exposure to buy-and-hold."""
        held = self.close[:-1] / self.close[0] * self.env.market.investable[self.rows.start]
        held /= held.sum(1, keepdims=True).clip(min=EPSILON)
        own, market = ((each * returns).sum(1) for each in (weights, held))
        return own - stats.regress(self.own - own, self.market - market)[1] * market

    @cached_property
    def _held(self) -> np.ndarray:
        """`[step, asset]` weights. An order that fills at the next close is not yet among them."""
        is_early = self.env.market.has_opens[self.rows][1:] | (self.env.account.fill == "close")
        return self.weights[:-1] + is_early * self._trades / self._equity[:, None]

    @cached_property
    def _stale(self) -> np.ndarray:
        """`[step, asset]`: whether the step ends with no new price, in assets that often do."""
        stale = self._is_unmoved(self.returns)
        stale &= np.maximum.accumulate(~stale[::-1])[::-1]  # a price must follow
        return stale & (self._mean(stale) > _OFTEN)

    @cached_property
    def _at_last_close(self) -> np.ndarray:
        """`[step, asset]`: whether an order fills at the close at which it was decided."""
        if self.env.account.fill == "close":
            return self.listed
        gaps = self.env.market.open[self.rows][1:].numpy(force=True) / self.close[:-1] - 1
        repeats = self._is_unmoved(gaps) & self.env.market.has_opens[self.rows][1:]
        return repeats & (self._mean(repeats) > _OFTEN)

    @cached_property
    def _at_stale_price(self) -> np.ndarray:
        return self._stale | (self._at_last_close & np.vstack([self._stale[:1], self._stale[:-1]]))

    @cached_property
    def _trades(self) -> np.ndarray:
        """`[step, asset]`: the value bought less the value sold, by the agent's own decisions."""
        orders = self.track.placed
        is_decided = ~orders["reason"].isin(_FORCED)
        return self._by_step(np.sign(orders["quantity"]) * orders["value"] * is_decided)

    @cached_property
    def _equity(self) -> np.ndarray:
        return np.where(self.track.equity > 0, self.track.equity, np.inf)[:-1]

    def _is_unmoved(self, moves: np.ndarray) -> np.ndarray:
        return self.listed & (np.abs(moves) <= _UNMOVED * self._mean(np.abs(self.returns)))

    def _mean(self, values: np.ndarray) -> np.ndarray:
        """Average `[step, asset]` values over the steps in which each asset is listed."""
        return (values * self.listed).sum(0) / self.listed.sum(0).clip(min=1)

    def _by_step(self, values: pd.Series) -> np.ndarray:
        """Sum a value of each order into a `[step, asset]` table."""
        orders, table = self.track.placed, np.zeros((self.steps + 1, len(self.env.bars.assets)))
        asset = pd.Index(self.env.bars.assets).get_indexer(pd.Index(orders["asset"]))
        np.add.at(table, (orders["step"].to_numpy(int), asset), values.to_numpy(float))
        return table[:-1]


def _last_new_price(stale: np.ndarray) -> np.ndarray:
    """Return the `[step, asset]` bar of the last new price at the start of each step."""
    is_stale = np.vstack([np.zeros_like(stale[:1]), stale[:-1]])
    return np.maximum.accumulate(np.where(is_stale, 0, np.arange(len(stale))[:, None]))


def _since_last_price(values: np.ndarray, stale: np.ndarray) -> np.ndarray:
    """Accumulate `[step, asset]` values, starting again at each new price."""
    totals = values.cumsum(0)
    return totals - np.take_along_axis(totals - values, _last_new_price(stale), 0)


def _standardized(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(0)) / values.std(0).clip(min=EPSILON)


def _z(products: np.ndarray) -> np.ndarray:
    """Return `[asset + 1]` z-scores of the mean: one per asset, then one for all pooled."""
    scale = np.maximum(products.std(0), EPSILON**2)
    scaled = products / scale * (scale > EPSILON**2)
    scaled = np.column_stack([scaled, scaled.sum(1)])
    return scaled.mean(0) / np.maximum(scaled.std(0), EPSILON) * len(scaled) ** 0.5
