"""Open-loop policies: those that read nothing of their account can act on all bars at once."""

import math

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import Tensor
from torchrl.envs import EnvBase

from trl_trading import keys
from trl_trading.envs.transformed import has_inverse, is_plain, pipeline, trading_env
from trl_trading.transforms import MarketFeature
from trl_trading.utils.parts import is_pure, is_user_defined, overrides

_VALUES_PER_PASS = 2**21  # of the observations


def can_run_ahead(env: EnvBase) -> bool:
    """Whether the ledger can take many of this env's decisions in one call.

    It cannot if that would skip an overlay, or any code of the user's that runs in a step.
    """
    transforms = pipeline(env)
    skippable = (is_pure(each) or _is_table(each) for each in transforms)
    return trading_env(env).can_run and all(skippable) and not any(map(has_inverse, transforms))


def _is_table(transform: object) -> bool:
    is_feature = isinstance(transform, MarketFeature) and is_plain(transform)
    return is_feature and not overrides(transform, "observe", "gather", "_reset")


class OpenLoop:
    """A feed-forward policy, and the market features that are all that it reads."""

    def __init__(self, policy: TensorDictModule, env: EnvBase) -> None:
        self.policy, self._tradable = policy, trading_env(env).market.tradable
        self.features = [
            each for each in pipeline(env) if _is_table(each) and each.name in policy.in_keys
        ]

    @classmethod
    def of(cls, agent: TensorDictModule, env: EnvBase) -> "OpenLoop | None":
        """Return None unless `agent` gives the same actions in one batch as bar by bar."""
        if not (can_run_ahead(env) and is_plain_network(agent)):
            return None
        found = cls(agent, env)
        known = {keys.TRADABLE, *(each.name for each in found.features)}
        return found if known.issuperset(agent.in_keys) else None

    def actions(self, bar: Tensor) -> Tensor:
        """Return the `[*bar.shape, A]` actions at these rows of the bars."""
        size = sum(math.prod(each.shape) for each in self.features)
        parts = []
        for rows in bar.flatten().split(max(_VALUES_PER_PASS // size, 1)):
            seen = {each.name: each.gather(rows) for each in self.features}
            seen[keys.TRADABLE] = self._tradable.index_select(0, rows)
            parts.append(self.policy(TensorDict(seen, rows.shape)).get(keys.ACTION))
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).unflatten(0, bar.shape)


def is_plain_network(network: torch.nn.Module) -> bool:
    """Whether it has no code of the user's, which may keep state, or mix the rows of a batch."""
    return not any(
        is_user_defined(each) or each._forward_hooks or each._forward_pre_hooks
        for each in network.modules()
    )
