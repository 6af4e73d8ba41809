"""`compile=true`."""

import torch
from torchrl.envs import EnvBase

from trl_trading.envs import TradingEnv
from trl_trading.envs.wrapping import unwrap
from trl_trading.errors import UserError
from trl_trading.losses import Learner, Offline
from trl_trading.losses.on_policy import ActorCritic
from trl_trading.losses.pathwise import Differentiator
from trl_trading.training.collectors import Collection, Single


def compile_parts(learner: Learner, env: EnvBase, collection: Collection) -> None:
    """Compile the ledger, unless its fused loop runs, and a plain actor-critic's loss.

    The other losses swap their weights in and out or differentiate twice, which no graph holds.
    """
    base, on_gpu = unwrap(env), (env.device or torch.device("cpu")).type == "cuda"
    steps_here = isinstance(collection, Single) and not isinstance(learner.recipe, Offline)
    ledger = isinstance(base, TradingEnv) and steps_here
    ledger = ledger and (isinstance(learner, Differentiator) or not base.is_fused)
    if not (ledger or type(learner) is ActorCritic):
        raise UserError(
            f"compile=true has nothing to speed up with loss={learner.recipe.name} on this env. "
            "Leave it out."
        )
    if not on_gpu:
        _require_compiler()
    mode = "reduce-overhead" if on_gpu else None  # which captures CUDA graphs
    if ledger:
        base.compile_ledger(mode=mode)
    if type(learner) is ActorCritic:
        learner.loss.compile(mode=mode)


def _require_compiler() -> None:
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except RuntimeError as error:
        raise UserError(
            "compile=true needs a C++ compiler, and torch finds none. Install one, or leave it out."
        ) from error
