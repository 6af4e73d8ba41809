"""TorchRL's `SACLoss` with a shorter forward pass. Tests hold the two equal."""

from collections.abc import Iterable
from functools import cached_property

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.objectives import SACLoss

from trl_trading import keys
from trl_trading.policies.off_policy import QValue, SquashedActor


class LeanSACLoss(SACLoss):
    """For a `SquashedActor` and twin `QValue` critics. It calls them without `vmap`."""

    actor_network: SquashedActor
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
