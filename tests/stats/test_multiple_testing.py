import numpy as np
import pytest
from arch.bootstrap import CircularBlockBootstrap

from trl_trading.stats import significance
from trl_trading.stats.significance import (
    bootstrap_estimates,
    expected_max_sharpe,
    pbo,
    probabilistic_sharpe_from_moments,
    spa_test,
)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(0, 0.01, shape)


def test_the_deflated_sharpe_ratio_of_the_worked_case():
    # Bailey and López de Prado, "The Deflated Sharpe Ratio" (2014).
    luck = expected_max_sharpe(100, 0.5 / 250)
    assert luck == pytest.approx(0.113172, abs=1e-6)
    deflated = probabilistic_sharpe_from_moments(luck, 2.5 / 250**0.5, 1250, -3, 10)
    assert deflated == pytest.approx(0.900397, abs=1e-6)


def test_hansens_test_counts_the_whole_search():
    gains = noise(1000, 50)
    best = gains[:, gains.mean(0).argmax()]
    assert spa_test(best[:, None]) < 0.05 < spa_test(gains)
    gains[:, 7] += 0.002
    assert spa_test(gains) < 0.01


def test_overfitting_is_a_coin_toss_on_noise_and_absent_with_a_real_winner():
    on_noise = [pbo(noise(600, 20, seed=seed)) for seed in range(60)]
    assert np.mean(on_noise) == pytest.approx(0.5, abs=0.08)
    assert pbo(noise(600, 20) + 0.005 * (np.arange(20) == 3)) == 0


@pytest.mark.parametrize("count", [1000, 50_000])
def test_bootstrap_errors_match_the_closed_forms(count):
    market, own = noise(2, count)
    sharpe, alpha = bootstrap_estimates(0.7 * market + own, market)
    assert sharpe.error == pytest.approx(count**-0.5, rel=0.15)
    assert alpha.error == pytest.approx(0.01 * count**-0.5, rel=0.15)


def test_returns_that_repeat_count_for_less():
    # Each of 1,000 returns comes twice, so there are still only 1,000.
    _, alpha = bootstrap_estimates(noise(1000).repeat(2), noise(2000, seed=1))
    assert alpha.error == pytest.approx(0.01 * 1000**-0.5, rel=0.15)


def test_the_resamples_are_those_of_a_circular_block_bootstrap():
    found = significance._resamples(100)
    draws = CircularBlockBootstrap(significance.block_size(100), np.arange(100), seed=0)
    assert found.tolist() == [
        np.bincount(d, minlength=100).tolist() for (d,), _ in draws.bootstrap(len(found))
    ]
