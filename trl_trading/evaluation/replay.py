"""Back-testing given actions."""

from dataclasses import replace
from pathlib import Path

from torchrl.envs import EnvBase

from trl_trading.data import Bars
from trl_trading.envs import Pieces, derive
from trl_trading.envs.actions import ActionsFile
from trl_trading.envs.wrapping import trading_env
from trl_trading.errors import UserError
from trl_trading.evaluation.backtest import result_of
from trl_trading.evaluation.result import Result
from trl_trading.evaluation.rollout import play
from trl_trading.policies.record import TrainingRecord


def replay(actions: str | Path, env: EnvBase, index: Bars | None = None) -> Result:
    """Run an actions file through `env`, from its first row's bar to the data's last."""
    base = trading_env(env)
    agent = ActionsFile(actions, base)
    if agent.first == len(base.bars) - 1:
        raise UserError(f"{actions} starts on the last bar, so nothing can fill. Start it earlier.")
    period = replace(base.period, name="replay", start=agent.first, stop=len(base.bars))
    single = derive(env, period=period, episodes=Pieces(), num_envs=1, record=True)
    single.reset()
    base = trading_env(single)
    if (start := int(base.plan.starts[0])) != agent.first:
        raise UserError(
            f"A transform needs the bars up to {base.bars.label(start)} as history, but {actions} "
            "starts before that. Start it later."
        )
    for _ in play(single, agent):
        pass
    return result_of(base, TrainingRecord(), index)
