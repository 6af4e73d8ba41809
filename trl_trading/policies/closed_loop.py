"""Closed-loop policies: those that read their account decide bar by bar, from a traced decision.

Only the observations, the network and the scheme run on each bar. The ledger then takes all the
actions in one call, as it takes those of an open-loop policy.
"""

from typing import Any

import torch
from tensordict.nn import TensorDictModule
from torch import Tensor
from torchrl.envs import EnvBase

from trl_trading import keys
from trl_trading.envs.episodes import CalendarSchedule
from trl_trading.envs.schemes import TargetScheme
from trl_trading.envs.transformed import pipeline, trading_env
from trl_trading.ledger import Stepper, Targets
from trl_trading.policies.open_loop import can_run_ahead, is_plain_network
from trl_trading.transforms import Observation
from trl_trading.utils import progress
from trl_trading.utils.parts import is_pure
from trl_trading.utils.tracing import trace

_KINDS = {"kind": torch.int8, "reason": torch.int8}  # the kernel's types; the others are float64


def closed_loop_actions(
    policy: TensorDictModule, env: EnvBase, count: int, state_size: int = 0
) -> Tensor | None:
    """Return the next `[count, B, A]` actions, the same to the bit as the env's steps would give.

    Return None if that would skip any code of the user's, or if a number is not finite.
    """
    base, observations = trading_env(env), [each for each in pipeline(env) if each.out_keys]
    scheme, start, every = base.scheme, base.state, base.schedule.multiple
    is_of_the_state = all(
        isinstance(each, Observation) and type(each)._step is Observation._step
        for each in observations
    )
    is_plain = can_run_ahead(env) and is_plain_network(policy) and is_pure(scheme)
    is_regular = not isinstance(base.schedule, CalendarSchedule)
    if not (is_plain and is_of_the_state and is_regular and start.cash.is_cpu):
        return None
    assert isinstance(scheme, TargetScheme)
    stepper, memory = Stepper(base.ledger, start, every), torch.zeros(base.num_envs, state_size)
    state, placed = stepper.state, dict[str, Any]()

    def decide() -> list[Tensor]:
        step = base.observe({keys.IS_INIT: is_init, keys.RNN_STATE: memory})
        for observation in observations:
            step = observation._call(step)
        action = (step := policy(step)).get(keys.ACTION)
        if state_size:
            memory.copy_(step.get(keys.RNN_STATE))
        for name, value in scheme.targets(action, state.tradable, state.bar)._asdict().items():
            if isinstance(value, Tensor):
                value = buffers[name].copy_(value)
            placed[name] = value
        # A discrete action hides a NaN that it was chosen from. Its log-probability does not.
        probes = () if action.is_floating_point() else (keys.LOG_PROB, keys.ACTION_VALUE)
        return [action, *(step.get(key) for key in probes if key in step)]

    is_init, shape = torch.zeros_like(start.halted, dtype=torch.bool), start.position.shape
    buffers = {
        name: torch.zeros(shape, dtype=_KINDS.get(name, torch.float64)) for name in Targets._fields
    }
    base.adopt(state)
    try:
        traced = trace(decide)
    finally:
        base.adopt(start)
    if traced is None:
        return None
    move = stepper.stepping(Targets(**placed))
    found = [each.new_empty(count, *each.shape) for each in traced()]
    arrays = [each.numpy() for each in found]
    memory.zero_()
    with torch.inference_mode():
        for number in progress.counting("Back-test", count, "decisions"):
            if number:
                move()
            for array, output in zip(arrays, traced(), strict=True):
                array[number] = output.numpy()
    return None if any(each.isnan().any() for each in found) else found[0]
