"""TorchRL's own losses: on our networks, or on an actor and critics of the user's."""

import inspect
from dataclasses import dataclass, field, fields
from typing import Any

from tensordict.nn import TensorDictModuleBase
from torch import nn
from torchrl.envs import EnvBase
from torchrl.objectives import CrossQLoss, DDPGLoss, LossModule, TQCLoss

from trl_trading import keys
from trl_trading.errors import OptionError, UserError
from trl_trading.losses.base import Algorithm, Learner
from trl_trading.losses.off_policy import OffPolicy, OffPolicyLearner
from trl_trading.losses.offline import Offline
from trl_trading.losses.on_policy import PPO, OnPolicy
from trl_trading.losses.sac import SAC
from trl_trading.policies import (
    ActionValues,
    DeterministicActor,
    Networks,
    QValue,
    StochasticActor,
    TanhNormalActor,
    Value,
)
from trl_trading.policies.heads import Head, PerEntry
from trl_trading.utils.options import Count, Positive, Share, Unit, checked, suggest

_NETWORKS = ("actor_network", "critic_network", "qvalue_network", "value_network")
_ENTROPY = -3.0  # per entry of a continuous action, as for `loss=sac`


def from_torchrl(module: type[LossModule], **settings: Any) -> Algorithm:
    """Make an algorithm of a TorchRL loss class, with our networks in the places that it has.

    A loss with a `critic_network` learns from fresh rollouts. Any other learns from a replay
    buffer or, if `demonstrations` is among the settings, from a teacher's episodes.

    Args:
        settings: those of `OnPolicy`, `OffPolicy` or `Offline`, and the loss's own arguments.
    """
    kind = algorithm_class(module, "demonstrations" in settings)
    own = [each.name for each in fields(kind) if each.name not in ("module", "options")]
    theirs = [name for name in parameters(module) if name not in _NETWORKS]
    if unknown := [name for name in settings if name not in (*own, *theirs)]:
        hint = suggest(unknown[0], [*own, *theirs])
        raise OptionError(unknown[0], f" is not an option of {module.__name__}. {hint}")
    options = {name: settings.pop(name) for name in list(settings) if name not in own}
    return kind(module=module, options=options, **settings)


def algorithm_class(module: type[LossModule], offline: bool) -> Any:
    if not parameters(module).keys() & set(_NETWORKS[1:]):
        raise UserError(
            f"{module.__name__} takes no critic_network, qvalue_network or value_network, so our "
            "networks do not fit it. Build it in Python, and pass it to Trainer."
        )
    if "critic_network" in parameters(module):
        return _StockOnPolicy
    return _StockOffline if offline else _StockOffPolicy


def parameters(module: type) -> dict[str, inspect.Parameter]:
    """Return a constructor's parameters, with those that it passes on to its base."""
    found: dict[str, inspect.Parameter] = {}
    for each in (each for each in module.__mro__ if "__init__" in vars(each)):
        own = list(inspect.signature(vars(each)["__init__"]).parameters.values())[1:]
        found = {p.name: p for p in own if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)} | found
        if not any(p.kind is p.VAR_KEYWORD for p in own):
            break
    return found


@dataclass(frozen=True, kw_only=True)
class _Stock(Algorithm):
    module: type[LossModule]
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.module.__name__.removesuffix("Loss").lower()

    def _make(self, defaults: dict[str, Any], **networks: nn.Module) -> LossModule:
        known = {k: v for k, v in defaults.items() if k in parameters(self.module)}
        try:
            return self.module(**networks, **known | self.options)
        except (TypeError, ValueError, RuntimeError, NotImplementedError) as error:
            reason = str(error).strip().splitlines()[0]
            raise UserError(f"{self.module.__name__} refuses these settings: {reason}") from error


@checked
@dataclass(frozen=True, kw_only=True)
class _StockOnPolicy(_Stock, OnPolicy):
    lr: Positive = 5e-4

    def objective(self, actor: StochasticActor, critic: Value) -> LossModule:
        return self._make({"functional": False}, actor_network=actor, critic_network=critic)


@dataclass(frozen=True, kw_only=True)
class _StockWithValues(_Stock):
    """A loss that learns the values of actions.

    Attributes:
        quantiles: of each critic of `TQCLoss`; by default 15.
        exploration: of a policy that is not stochastic: the deviation of its noise, by default
            0.7 of the action's width, or its chance of a random choice, by default 0.2.
    """

    quantiles: Count | None = None
    exploration: Positive | None = None

    def __post_init__(self) -> None:
        if self.quantiles and not issubclass(self.module, TQCLoss):
            raise OptionError("quantiles", " goes with TQCLoss alone. Drop it.")

    def check(self, env: EnvBase) -> None:
        self._require(
            env, "discrete" if "action_space" in parameters(self.module) else "continuous"
        )

    def build(self, networks: Networks) -> Learner:
        build = self._discrete if networks.specs.discrete else self._continuous
        actor, loss = build(networks)
        if self.exploration and not isinstance(actor, DeterministicActor | ActionValues):
            raise OptionError("exploration", " is for a policy that is not stochastic. Drop it.")
        getattr(loss, "target_entropy", None)  # becomes a buffer when first read
        return OffPolicyLearner(self, networks.policy(actor), loss)  # type: ignore[arg-type]

    def _continuous(self, networks: Networks) -> tuple[Head, LossModule]:
        takes, module = parameters(self.module), self.module
        actor: Head
        if issubclass(module, DDPGLoss) or "policy_noise" in takes:
            actor = DeterministicActor(networks.encoder(), self.exploration or 0.7)
        else:
            actor = TanhNormalActor(networks.encoder())
        critic = QValue(
            networks.encoder(with_action=True),
            quantiles=self.quantiles or (15 if issubclass(module, TQCLoss) else 1),
            batch_norm=issubclass(module, CrossQLoss),
        )
        heads: dict[str, nn.Module] = {"actor_network": actor}
        heads["qvalue_network" if "qvalue_network" in takes else "value_network"] = critic
        if "expectile" in takes:
            heads["value_network"] = Value(networks.encoder())
        defaults = {
            "bounds": actor.bounds.limits,
            "target_entropy": _ENTROPY * networks.specs.actions,
        }
        return actor, self._make(defaults, **heads)

    def _discrete(self, networks: Networks) -> tuple[Head, LossModule]:
        takes, values = parameters(self.module), ActionValues(networks.encoder(), dueling=True)
        defaults = {"action_space": "categorical", "num_actions": networks.specs.choices}
        if "actor_network" not in takes:
            values.epsilon.fill_(self.exploration or 0.2)
            return values, self._make(defaults, value_network=PerEntry(values))
        actor = StochasticActor(networks.encoder())
        heads = {"actor_network": PerEntry(actor), "qvalue_network": PerEntry(values)}
        if "value_network" in takes:
            heads["value_network"] = PerEntry(Value(networks.encoder()))
        loss = self._make(defaults, **heads)
        if "value_network" in takes:
            loss.set_keys(state_action_value=keys.ACTION_VALUE)
        return actor, loss


@checked
@dataclass(frozen=True, kw_only=True)
class _StockOffPolicy(_StockWithValues, OffPolicy):
    def __post_init__(self) -> None:
        super().__post_init__()
        if issubclass(self.module, CrossQLoss) and self.tau != OffPolicy.tau:
            raise OptionError("tau", " has no effect: CrossQ has no target network. Drop it.")


@checked
@dataclass(frozen=True, kw_only=True)
class _StockOffline(_StockWithValues, Offline):
    """A loss that learns from a teacher's episodes.

    Attributes:
        gamma: the discount.
        tau: how far a target network moves towards its source at each update.
    """

    lr: Positive = 3e-3
    gamma: Unit = 0.9
    tau: Share = 0.02
    n_steps = 1


def learner_for(
    loss: LossModule, actor: TensorDictModuleBase, algorithm: Algorithm | None
) -> Learner:
    """Make a learner of a user's loss module and actor.

    Args:
        algorithm: gives the settings of the loop, such as the learning rate and the batch size. By
            default, a loss with target networks or action values gets those of `SAC`, and any
            other those of `PPO`.
    """
    if algorithm is None:
        names = [name for name, _ in loss.named_children()]
        replays = hasattr(loss, "qvalue_network") or any(n.startswith("target_") for n in names)
        algorithm = SAC() if replays and not hasattr(loss, "critic_network") else PPO()
    getattr(loss, "target_entropy", None)  # becomes a buffer when first read
    return algorithm.wrap(loss, actor)
