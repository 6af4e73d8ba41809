"""Back-tests, baselines, comparisons and reports."""

from trl_trading.evaluation.backtest import evaluate
from trl_trading.evaluation.result import Result
from trl_trading.evaluation.runner import Validation
from trl_trading.stats.verdict import Verdict

__all__ = ["Result", "Validation", "Verdict", "evaluate"]
