"""`backtest`: a saved policy, or given actions."""

from dataclasses import replace
from pathlib import Path

from torchrl.envs import TransformedEnv

from trl_trading.app import console
from trl_trading.app.assembly import parts, sources
from trl_trading.app.assembly.process import isolated
from trl_trading.app.config import scope
from trl_trading.app.config.compose import Config
from trl_trading.app.stored import folders
from trl_trading.app.work import backtesting
from trl_trading.data import Period
from trl_trading.envs import Pieces
from trl_trading.errors import UserError
from trl_trading.evaluation import result
from trl_trading.evaluation.replay import replay
from trl_trading.transforms import Overlay


def command(config: Config, run: str | None, actions: str | None) -> None:
    if (run is None) == (actions is None):
        raise UserError("Give either run=DIR, for a saved policy, or actions=FILE, to replay.")
    with folders.output(config, "backtest", result.FILES) as folder:
        if run is not None:
            outcome = backtesting.of_run(Path(run), config, None, ())
        else:
            with isolated(config.seed, config.threads):
                outcome = replay(str(actions), _replay_env(config), sources.make_index(config))
        backtesting.write(outcome, folder, config, "Back-test")
    console.result("Back-test", outcome)
    console.say(f"\nWrote {folder}. Open {folder / 'report.html'}.")


def _replay_env(config: Config) -> TransformedEnv:
    """The env for given actions, which look at nothing: only overlays have an effect."""
    bars = sources.make_bars(config)
    added = {name: n for name, n in (config.transforms or {}).items() if name not in scope.SHIPPED}
    overlays = parts.make_transforms(replace(config, transforms=added, data={}))
    if idle := [each for each in overlays if not isinstance(each, Overlay)]:
        raise UserError(f"{type(idle[0]).__name__} has no effect on given actions. Drop it.")
    return parts.market_env(config, bars, Period.whole(bars), overlays, Pieces())
