"""Soft actor-critic."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.objectives import DiscreteSACLoss, SACLoss

from trl_trading import keys
from trl_trading.errors import OptionError
from trl_trading.losses.base import Learner
from trl_trading.losses.off_policy import OffPolicy, OffPolicyLearner
from trl_trading.policies import Networks, StochasticActor
from trl_trading.policies.heads import ActionValues, PerEntry, QValue, TanhNormalActor
from trl_trading.utils.options import Positive, checked


@checked
@dataclass(frozen=True, kw_only=True)
class SAC(OffPolicy):
    """Soft actor-critic, for continuous and discrete actions.

    Attributes:
        temperature: the weight of entropy at the start; by default 0.005, or for discrete
            actions 0.03.
        auto_temperature: tune it to keep the entropy at `target_entropy`.
        target_entropy: per entry of the action; by default -3, or for discrete actions 0.5.
    """

    temperature: Positive | None = None
    auto_temperature: bool = True
    target_entropy: float | None = None

    def __post_init__(self) -> None:
        if self.target_entropy is not None and not self.auto_temperature:
            raise OptionError("target_entropy", " needs loss.auto_temperature=true. Drop one.")

    def build(self, networks: Networks) -> Learner:
        specs = networks.specs
        temperature, entropy = (0.03, 0.5) if specs.discrete else (0.005, -3.0)
        entropy = entropy if self.target_entropy is None else self.target_entropy
        shared: dict[str, Any] = {
            "alpha_init": self.temperature or temperature,
            "fixed_alpha": not self.auto_temperature,
            "loss_function": "l2",
        }
        if specs.choices is None:
            actor = TanhNormalActor(networks.encoder())
            critic = QValue(networks.encoder(with_action=True))
            loss = FastSACLoss(actor, critic, target_entropy=specs.actions * entropy, **shared)
            _ = loss.target_entropy  # becomes a buffer when first read, and so part of the state
            return OffPolicyLearner(self, networks.policy(actor), loss)
        chooser = StochasticActor(networks.encoder())
        loss = DiscreteSACLoss(
            PerEntry(chooser),
            PerEntry(ActionValues(networks.encoder(), dueling=True)),
            action_space="categorical",
            num_actions=specs.choices,
            target_entropy=entropy,
            **shared,
        )
        return OffPolicyLearner(self, networks.policy(chooser), loss)


class FastSACLoss(SACLoss):
    """For a `TanhNormalActor` and twin `QValue` critics. It calls them without `vmap`."""

    actor_network: TanhNormalActor
    qvalue_network: QValue

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        actor, after = self.actor_network, batch.get("next")
        alpha, weight = self.log_alpha.detach().exp(), batch.get(keys.PRIORITY_WEIGHT, None)
        critics = self._stacked(self.qvalue_network_params)
        with torch.no_grad():
            action, log_prob = actor.get_dist(after).rsample_and_log_prob()
            targets = self._stacked(self.target_qvalue_network_params)
            later = self._values(targets, after, action).amin(0) - alpha * log_prob
            discount = self.value_estimator.gamma ** batch.get(keys.STEPS, 1)
            goes_on = discount * ~after.get(keys.TERMINATED)
            target = torch.addcmul(after.get(keys.REWARD)[:, 0], goes_on[:, 0], later)
        errors = self._values(critics, batch, batch.get(keys.ACTION)) - target
        action, log_prob = actor.get_dist(batch).rsample_and_log_prob()
        value = self._values((each.detach() for each in critics), batch, action).min(0).values
        batch.set("td_error", errors.detach().abs().amax(0))

        def mean(values: Tensor) -> Tensor:
            return values.mean() if weight is None else (values * weight).sum() / weight.sum()

        entropy = -log_prob.detach()
        return TensorDict(
            loss_actor=mean(alpha * log_prob - value),
            loss_qvalue=mean(errors.square().sum(0)),
            loss_alpha=self.log_alpha * (mean(entropy) - self.target_entropy),
            alpha=alpha,
            entropy=entropy.mean(),
        )

    def _values(self, weights: Iterable[Tensor], batch: TensorDictBase, action: Tensor) -> Tensor:
        """`[2, transitions]`, from the critics' `weights`, each stacked along its first axis."""
        seen, values = self.qvalue_network.inputs(batch, action), []
        kept = [module._parameters[path[-1]] for path, module in self._slots.items()]
        try:
            for twin in zip(*(each.unbind() for each in weights), strict=True):
                self._install(twin)
                values.append(self.qvalue_network.value(seen))
        finally:
            self._install(kept)
        return torch.stack(values)[..., 0]

    def _install(self, weights: Iterable[Tensor | None]) -> None:
        for (path, module), weight in zip(self._slots.items(), weights, strict=True):
            module._parameters[path[-1]] = weight  # type: ignore[assignment]

    def _stacked(self, params: TensorDictBase) -> list[Tensor]:
        return [params.get(path) for path in self._slots]

    @cached_property
    def _slots(self) -> dict[tuple[str, ...], nn.Module]:
        """Where each weight goes. `torch.func.functional_call` would look them up at every call."""
        return {
            (*filter(None, prefix.split(".")), name): module
            for prefix, module in self.qvalue_network.named_modules()
            for name, weight in module._parameters.items()
            if weight is not None
        }
