"""Choosing the source of batches that a learner needs."""

from torchrl.envs import EnvBase

from trl_trading.errors import UserError
from trl_trading.losses import Learner
from trl_trading.losses.on_policy import ActorCritic
from trl_trading.training.collectors import Collection
from trl_trading.training.sources import Rollouts, Source


def open_source(env: EnvBase, learner: Learner, collection: Collection) -> Source:
    if isinstance(learner, ActorCritic):
        return Rollouts(env, learner, collection)
    raise UserError(
        f"{type(learner.recipe).__name__} names no source of batches. Subclass OnPolicy, "
        "OffPolicy, Offline or Pathwise from trl_trading.losses."
    )
