"""The `explain` command."""

from pathlib import Path
from typing import Literal

from trl_trading.commands._command import announce, command
from trl_trading.envs import SequentialEpisodes
from trl_trading.errors import UserError
from trl_trading.evaluation.backtest import backtest_agent
from trl_trading.evaluation.explanation import Explanation, explain_agent
from trl_trading.experiment.build import env_classes, market_env
from trl_trading.experiment.experiment import Experiment, PathLike
from trl_trading.experiment.key_sets import SAVED
from trl_trading.experiment.result_folder import provenance
from trl_trading.experiment.run_folder import optional_output
from trl_trading.reporting.pages import explanation_report
from trl_trading.tasks.trading.task import TradingTask
from trl_trading.utils import storage


@command(SAVED | {"benchmark"}, writes=True)
def explain(
    run: PathLike, *overrides: str, period: Literal["train", "valid", "test"] = "valid"
) -> Explanation:
    """Show a policy's feature importances and its profit attribution.

    Args:
        run: the folder of a run, a walk-forward or a policy.
        period: the period to explain: train, valid or test.

    Examples:
        explain run=runs/first
    """
    experiment = Experiment.open(run, overrides)
    env_classes(experiment.config.env)  # which refuses any other kind of env
    task, config = TradingTask(experiment), experiment.config
    with optional_output(config, ("explain.json", "report.html")) as folder:
        if (rows := task.period(period)).stop - rows.start < 3:
            raise UserError(
                f"The data has no bars in this run's {period} period. Choose another period=."
            )
        with experiment.isolated():
            transforms = experiment.restored_transforms()
            env = market_env(config, task.bars, rows, transforms, SequentialEpisodes())
            agent = experiment.saved.agent(env, experiment.untrained)
            result = backtest_agent(agent, env, rows, task.references, with_verdict=False)
            found = explain_agent(agent, env, rows, result)
        if folder is not None:
            report = explanation_report(f"Why {Path(run).name} trades", found)
            with storage.staging(folder) as stage:
                storage.write_json(stage / "explain.json", found.to_json())
                report.write(stage / "report.html", provenance(config, None))
            announce(report, folder)
    return found
