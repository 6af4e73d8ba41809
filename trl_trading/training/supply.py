"""Choosing the source of batches that a learner needs."""

from torchrl.envs import EnvBase

from trl_trading.errors import UserError
from trl_trading.losses import Learner, Offline
from trl_trading.losses.off_policy import Replayer
from trl_trading.losses.on_policy import ActorCritic
from trl_trading.losses.pathwise import Differentiator
from trl_trading.training.collectors import Collection, Single
from trl_trading.training.differentiable import Differentiable
from trl_trading.training.recorded import Demonstrations, Replay
from trl_trading.training.sources import Rollouts, Source


def open_source(env: EnvBase, learner: Learner, collection: Collection) -> Source:
    recipe = learner.recipe
    uncollected = isinstance(recipe, Offline) or isinstance(learner, Differentiator)
    if uncollected and collection != Single():
        raise UserError(
            f"loss={recipe.name} uses no collector, so collector settings would have no effect. "
            "Leave them out."
        )
    if isinstance(recipe, Offline):
        return Demonstrations(env, learner, recipe)
    if isinstance(learner, Differentiator):
        return Differentiable(env, learner)
    if isinstance(learner, Replayer):
        return Replay(env, learner, collection)
    if isinstance(learner, ActorCritic):
        return Rollouts(env, learner, collection)
    raise UserError(
        f"{type(recipe).__name__} has no source of batches. Subclass OnPolicy, Offline or "
        "Pathwise, or subclass OffPolicy and build a Replayer."
    )
