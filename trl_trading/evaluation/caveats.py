"""What qualifies a result, whatever its returns: above all, the bars that its policy has seen."""

import pandas as pd
from torchrl.envs import EnvBase

from trl_trading.data import Bars
from trl_trading.envs import TradingEnv
from trl_trading.envs.transformed import pipeline, trading_env
from trl_trading.policies.agent import Agent, TrainingRecord
from trl_trading.stats.verdict import Caveats
from trl_trading.transforms import Normalize


def record_caveats(record: TrainingRecord, bars: Bars, first: int) -> Caveats:
    """Return the caveats that a policy's training record puts on a result from row `first` on."""
    end, withheld = record.end_on(bars), None
    if end is not None and bars.times[first] < pd.Timestamp(end):
        withheld = (
            f"the policy was trained and selected on bars before {end}, so this is not out of "
            "sample. Test it from that time on."
        )
    return Caveats(record.warnings, end, withheld)


def agent_caveats(agent: Agent, given: EnvBase, judged: TradingEnv) -> Caveats:
    """Return the in-sample caveats of an agent that traded `judged`, derived from `given`."""
    base, period, first = trading_env(given), judged.period, int(judged.plan.starts[0])
    if (record := agent.seen) is not None and record.end is not None:
        return record_caveats(record, judged.bars, first)
    if agent.kind != "policy":  # it reads no observation, and its record is all that it has seen
        return Caveats()
    has_weights = any(True for part in agent.parts() for _ in part.parameters(recurse=False))
    in_sample = period.name in ("train", "valid")
    is_split = in_sample and period.fit.stop < len(judged.bars)
    trained_here = base.has_traded and base.period.name == "train" and first < base.period.stop - 1
    if trained_here or (is_split and has_weights):
        reason = "these are the agent's training or validation bars, so this is not out of sample."
        return Caveats(withheld=f"{reason} Use the test period.")
    if is_split or (in_sample and has_weights):
        doubt = "so it may not be out of sample. Use the test period from `split`."
        return Caveats((f"This is not a test period, {doubt}",))
    if first < period.fit.stop - 1 and any(isinstance(t, Normalize) for t in pipeline(given)):
        doubt = "so the agent's observations hold look-ahead. Use a period from `split`."
        return Caveats((f"Normalize was fitted on the bars that are tested, {doubt}",))
    return Caveats()
