"""Statistics over seeds. They measure the luck of training, and not that of the test period."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import scipy

_LEVEL = 0.95


def mean_interval(values: pd.Series) -> tuple[float, float]:
    """Return Student's 95% interval of the mean, which one value does not have."""
    if (count := values.count()) < 2:
        return np.nan, np.nan
    half = scipy.stats.t.ppf((1 + _LEVEL) / 2, count - 1) * values.std() / count**0.5
    return values.mean() - half, values.mean() + half


def difference(own: pd.Series, other: pd.Series) -> dict[str, float]:
    """Test the difference between two configs' figures, each indexed by seed.

    The test is paired if they have the same seeds, and otherwise Welch's. A config with one run,
    such as a rule, counts as exact.
    """
    own, other = own.dropna().sort_index(), other.dropna().sort_index()
    found = {"difference": own.mean() - other.mean(), "p_value": np.nan}
    if min(len(own), len(other)) == 0 or max(len(own), len(other)) < 2:
        return found
    if own.index.equals(other.index) or 1 in (len(own), len(other)):
        pairs = own.to_numpy() - other.to_numpy()
        p_value = scipy.stats.ttest_1samp(pairs, 0.0).pvalue if pairs.std() > 1e-12 else np.nan
    else:
        p_value = scipy.stats.ttest_ind(own, other, equal_var=False).pvalue
    return found | {"p_value": float(p_value)}


def holm(p_values: pd.Series) -> pd.Series:
    """Correct p-values for their number. Those that are missing stay so."""
    from statsmodels.stats.multitest import multipletests  # only `compare` waits for its import

    if (known := p_values.dropna()).empty:
        return p_values
    return pd.Series(multipletests(known, method="holm")[1], known.index).reindex(p_values.index)


def interquartile_mean(by_market: Sequence[np.ndarray]) -> Mapping[str, float]:
    """Return the mean of the middle half of all runs, with a bootstrap stratified by market.

    See Agarwal and others (2021), "Deep reinforcement learning at the edge of the statistical
    precipice".
    """
    found = {
        "iqm": scipy.stats.trim_mean(np.concatenate(by_market), 0.25),
        "low": np.nan,
        "high": np.nan,
    }
    if min(map(len, by_market)) > 1:
        rng = np.random.default_rng(0)
        draws = np.hstack([rng.choice(runs, (5000, len(runs))) for runs in by_market])
        tails = [(1 - _LEVEL) / 2, (1 + _LEVEL) / 2]
        found["low"], found["high"] = np.quantile(scipy.stats.trim_mean(draws, 0.25, axis=1), tails)
    return found
