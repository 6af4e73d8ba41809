"""An agent on disk: JSON and safetensors, with all that it needs to act."""

import hashlib
import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import pandas as pd
from tensordict import TensorDict
from torch import Tensor
from torch.nn.parameter import is_lazy
from torchrl.envs import EnvBase, Transform

from trl_trading.data import Bars
from trl_trading.envs.transformed import frozen_clone, load_state, pipeline, trading_env
from trl_trading.errors import UserError
from trl_trading.experiment import migrations
from trl_trading.experiment.build import make_algorithm, make_encoder, make_strategy
from trl_trading.experiment.code import code_digests, config_parts, named_parts, refuse_edits
from trl_trading.experiment.config import Config, Node
from trl_trading.policies import Networks, Policy, Specs
from trl_trading.policies.agent import Agent, TrainingRecord
from trl_trading.policies.module import ModuleDescription, ModulePolicy
from trl_trading.policies.policy import Ensemble
from trl_trading.policies.specs import Key, Shape
from trl_trading.strategies.agents import StrategyAgent, unpack_bars
from trl_trading.utils import storage
from trl_trading.utils.parts import is_builtin
from trl_trading.utils.process import isolated
from trl_trading.utils.storage import FORMAT

log = logging.getLogger(__name__)
BEFORE_REFIT = "before_refit"  # in a run folder: the policy that the validation result is of
EARLIER_POLICIES = "earlier_policies"  # in a run folder: policies replaced by further training
WEIGHTS = "weights.safetensors"


@dataclass(frozen=True)
class SavedPolicy:
    """A policy folder, which holds any kind of agent.

    Attributes:
        config: the config of the run that trained the agent.
        market: the `Task.description`. For a market, that is its `assets`, `bar_seconds`, `start`,
            `valid_start`, `test_start`, any synthetic `seed`, and whether the agent `is_fitted`.
        extra_transforms: the classes of the transforms that were passed in Python.
        members: for an ensemble, the `loss` node of each.
        code: digests of the user's own parts, as they were in training.
        warnings: those raised before and during training.
        speeds: each network's `Policy.speed`; empty if all trade at full speed.
        module: for a policy from `save_run`, how it is built and what it reads.
    """

    folder: Path
    config: Config
    specs: Specs
    market: dict[str, Any]
    extra_transforms: list[str]
    members: list[Node]
    code: dict[str, str]
    warnings: Sequence[str]
    speeds: list[float] = field(default_factory=list)
    module: ModuleDescription | None = None

    @classmethod
    def open(cls, path: str | Path) -> "SavedPolicy":
        """Read a policy folder, or the one in a run folder."""
        folder = Path(path).expanduser()
        if (folder / "policy").is_dir():
            folder = folder / "policy"
        if not (folder / "policy.json").is_file():
            remedy = "Give the folder of one run. For a sweep, `compare` names the run to use"
            if (folder / "config.yaml").exists():
                remedy = "Resume it"
            raise UserError(f"There is no trained policy at {path}. {remedy}.")
        saved = storage.read_json(file := folder / "policy.json")
        with storage.reading(file):
            saved = migrations.policy(saved)
            config, specs = Config(**saved["config"]), Specs.from_json(saved["specs"])
            if market := dict(saved["market"]):
                market |= {key: market[key] for key in ("assets", "bar_seconds", "test_start")}
            module = ModuleDescription.from_json(saved["module"]) if saved.get("module") else None
            rest = (saved[key] for key in ("passed", "members", "code", "warnings", "speeds"))
            return cls(folder, config, specs, market, *rest, module=module)  # type: ignore[misc]

    @property
    def record(self) -> TrainingRecord:
        end = self.market["test_start"] if self.market.get("is_fitted") else None
        return TrainingRecord(end, self.market.get("seed"), tuple(self.warnings))

    @property
    def digest(self) -> str:
        """A hash of the weights, by which a paper account identifies its policy."""
        with storage.reading(self.folder / WEIGHTS):
            return hashlib.sha256((self.folder / WEIGHTS).read_bytes()).hexdigest()

    def earlier(self, digest: str) -> "SavedPolicy | None":
        """Find the policy with this digest among those that further training has replaced."""
        folder = self.folder.parent / EARLIER_POLICIES / digest[:16]
        return self.open(folder) if folder.is_dir() else None

    def write(self, agent: Agent, env: EnvBase) -> "SavedPolicy":
        """Write the folder atomically, and open it. A replaced policy is kept for its accounts."""
        home, name = self.folder.parent, self.folder.name
        if name == "policy" and (self.folder / WEIGHTS).is_file():
            kept = self.digest[:16]
            with storage.staging(home / EARLIER_POLICIES, [kept]) as stage:
                shutil.copytree(self.folder, stage / kept)
        with storage.staging(home, [name]) as stage:
            (stage / name).mkdir()
            self._write(stage / name, agent, env)
        return self.open(self.folder)

    def _write(self, folder: Path, agent: Agent, env: EnvBase) -> None:
        names = _names(transforms := pipeline(env))
        states = {
            name: _state(frozen_clone(each)) for name, each in zip(names, transforms, strict=True)
        }
        files = agent.tensors(self.config.strategy)
        files["transforms"] = TensorDict(states).flatten_keys("/").to_dict()
        for name, tensors in files.items():
            _save(tensors, folder / f"{name}.safetensors")
        own: Node = {"speeds": [], "module": None} | agent.description()
        rebuild = named_parts({"_target_": (own["module"] or {}).get("rebuild")})
        code = code_digests([*map(type, transforms), *config_parts(self.config), *rebuild])
        content = {"format": FORMAT, "config": vars(self.config), "specs": self.specs.to_json()}
        content |= {"market": self.market, "passed": self.extra_transforms, "members": self.members}
        content |= {"code": code | self.code, "warnings": self.warnings}
        storage.write_json(folder / "policy.json", content | own)

    def as_student(self, hidden: Sequence[int]) -> "SavedPolicy":
        """Describe the sibling folder for a `Student`'s network, with the config of `loss=bc`."""
        network = {"_target_": "trl_trading.policies.MLP", "hidden": list(hidden)}
        config = replace(self.config, policy=network, loss={"_target_": "trl_trading.losses.BC"})
        if self.config.policy.get("feedback"):
            seen = {"feedback": {"_target_": "trl_trading.transforms.Feedback"}}
            config = replace(config, transforms=(config.transforms or {}) | seen)
        return replace(self, folder=self.folder.with_name("student"), config=config)

    def agent(self, env: EnvBase, extra: Sequence[Transform] = ()) -> Agent:
        """Load the agent, ready to act in `env`. `extra` are transforms from Python."""
        if self.config.strategy:
            return self.strategy(extra)
        policy = self.policy_for(Specs.of(env))
        for network in policy.networks if self.speeds else ():
            network.leverage = trading_env(env).account.leverage
        return policy.to(env.device or "cpu")

    def strategy(self, extra: Sequence[Transform] = ()) -> StrategyAgent:
        """Build the strategy, and fit it as it was fitted then."""
        strategy = make_strategy(self.config.strategy, self.config, extra=extra)
        refuse_edits(self.code, named_parts(self.config.strategy))
        agent = StrategyAgent(strategy)
        if strategy.learns:
            with storage.reading(file := self.folder / "training.safetensors"):
                training, then = unpack_bars(_load(file)), _load(self.folder / WEIGHTS)["newest"]
            agent = StrategyAgent(strategy, training, self.config.seed)
            if not agent.newest_weights().allclose(then, 1e-5, 1e-8, equal_nan=True):
                _warn_of_new_fit(strategy.name, self.folder)
        if strategy.digest():
            now = agent.tensors(self.config.strategy)["weights"]["identity"]
            if not now.equal(_load(self.folder / WEIGHTS)["identity"]):
                raise UserError(
                    f"A run among the parts of {self.folder.parent} has changed since that blend "
                    "was made. Restore it, or make the blend again with `train`."
                )
        agent.record = self.record | strategy.record
        return agent

    def policy_for(self, specs: Specs) -> Policy:
        """Return the policy for an env with `specs`, refusing any that it was not trained for."""
        policy, trained = self.policy(), self.specs

        def shapes(of: Specs) -> dict[Key, Shape]:
            free = policy.is_asset_agnostic
            return {
                key: shape[free and of.per_asset(key) :] for key, shape in of.observations.items()
            }

        before, now = shapes(trained), shapes(specs)
        for key in {**before, **now}:
            if before.get(key) != now.get(key):
                raise UserError(
                    f"The policy was trained with the observation {key!r} as "
                    f"{before.get(key, 'absent')}, but here it is {now.get(key, 'absent')}. Keep "
                    "the observations as they were, or train a new policy."
                )
        if specs.assets == trained.assets and specs.action_shape != trained.action_shape:
            raise UserError(
                f"The policy's action has shape {list(trained.action_shape)}, but this env's has "
                f"{list(specs.action_shape)}. Leave the action scheme as it was."
            )
        if specs.choices != trained.choices:
            raise UserError(
                f"The policy picks among {trained.choices or 'continuous'} actions, but this env "
                f"has {specs.choices or 'continuous ones'}. Leave the action scheme as it was."
            )
        if specs.low and (min(specs.low) < min(trained.low) or max(specs.high) > max(trained.high)):
            raise UserError(
                f"The policy's actions run from {min(trained.low):g} to {max(trained.high):g}, so "
                "it would not use wider limits. Leave env.short and the limits as they were."
            )
        if specs.assets == trained.assets:
            return policy  # it keeps its trained bounds, so its actions keep their scale
        return self.policy(specs.seeing({key: specs.observations[key] for key in before}))

    def policy(self, specs: Specs | None = None) -> Policy:
        """Load the network on the CPU, for its training specs or for compatible `specs`."""
        losses = self.members or [self.config.loss]
        # What a loss optimises no longer matters, but one that has its own `build` makes the actor.
        builders = [
            kind
            for kind in named_parts(*losses)
            if hasattr(kind, "build") and not is_builtin(kind.build)
        ]
        refuse_edits(self.code, [*named_parts(self.config.policy), *builders, *self._rebuilders()])
        if self.module is not None:
            weights = _load(self.folder / WEIGHTS)
            with isolated(), storage.reading(self.folder / "policy.json"):
                loaded = ModulePolicy.load(self.module, self.specs, weights)
            loaded.record = self.record
            return loaded.eval()
        with isolated():
            built = [
                make_algorithm(replace(self.config, loss=loss))
                .build(Networks(specs or self.specs, make_encoder(self.config)))
                .policy
                for loss in losses
            ]
            for network, speed in zip(built, self.speeds, strict=False):
                network.speed, network.leverage = speed, self.config.env["leverage"]
            policy = Ensemble(built) if self.members else built[0]
            try:
                policy.load_state_dict(_load(self.folder / WEIGHTS))
            except RuntimeError as error:
                raise UserError(
                    f"The weights in {self.folder} do not fit the network that its config builds: "
                    f"{str(error).splitlines()[-1].strip()} Restore the class as it was."
                ) from error
        policy.record = self.record
        return policy.eval()

    def _rebuilders(self) -> list[Any]:
        return list(named_parts({"_target_": self.module and self.module.rebuild}))

    def restore(self, transforms: Sequence[Transform]) -> None:
        """Give new transforms the statistics that were fitted in training."""
        refuse_edits(self.code, map(type, transforms))
        states: dict[str, Any] = {}
        for key, value in _load(self.folder / "transforms.safetensors").items():
            name, entry, *inner = key.split("/", 2)
            state = states.setdefault(name, {})
            (state.setdefault(entry, {}) if inner else state)[(inner or [entry])[0]] = value
        for name, transform in zip(_names(transforms), transforms, strict=True):
            if name in states:
                load_state(transform, states.pop(name))
        if states:
            raise UserError(
                f"The policy was trained with the statistics of {min(states).partition('#')[0]}, "
                "so that transform cannot be dropped. Leave it in."
            )


@lru_cache
def _warn_of_new_fit(name: str, folder: Path) -> None:
    log.warning(
        f"Fitted again, {name} gives other weights than when it was saved in {folder}. Seed its "
        "`fit`, or go back to the code and the libraries that it had."
    )


def _names(transforms: Sequence[Transform]) -> list[str]:
    """Name each transform so that adding or dropping other kinds does not rename it."""
    kinds = [type(each).__name__ for each in transforms]
    return [f"{kind}#{kinds[:index].count(kind)}" for index, kind in enumerate(kinds)]


def _state(transform: Transform) -> dict[str, Any]:
    return {name: v for name, v in transform.state_dict(keep_vars=True).items() if not is_lazy(v)}


def _save(state: dict[str, Any], path: Path) -> None:
    path.write_bytes(
        storage.pack_tensors({k: v for k, v in state.items() if isinstance(v, Tensor)})
    )


def _load(path: Path) -> dict[str, Tensor]:
    with storage.reading(path):
        return storage.unpack_tensors(path.read_bytes(), path)


def aligned_bars(bars: Bars, saved: SavedPolicy, takes_any: bool = False) -> Bars:
    """Align the bars to the policy's assets and their order, and check the bar size."""
    size = pd.Timedelta(seconds=saved.market["bar_seconds"])
    is_made_up = saved.market.get("seed") is not None  # so its names and its clock are nominal
    if bars.bar_size != size and len(bars) > 2 and not (is_made_up and bars.seed is None):
        raise UserError(
            f"The policy was trained on bars of {size}, but these are of {bars.bar_size}. "
            "Use data with the same bar size."
        )
    known = saved.market["assets"]
    is_unnamed = len(known) == 1 or (is_made_up and not set(known) & set(bars.assets))
    if takes_any or (len(known) == len(bars.assets) and is_unnamed):
        return bars
    if set(bars.assets) - set(known) and (
        saved.config.strategy or saved.policy().is_asset_agnostic
    ):
        return bars
    if not set(known) & set(bars.assets):
        raise UserError(
            f"The data has none of the policy's assets ({', '.join(known[:8])}). Use data with "
            "those assets, or train policy=eiie or policy=attention, which can trade new assets."
        )
    return limit_assets(bars, known, "The policy")


def limit_assets(bars: Bars, known: Sequence[str], whose: str) -> Bars:
    if len(known) == len(bars.assets) == 1:  # a file's one asset is named after the file
        return bars.replace(
            assets=known, calendars=dict(zip(known, bars.calendars.values(), strict=False))
        )
    if lacking := [asset for asset in known if asset not in bars.assets]:
        log.warning(f"The data lacks {', '.join(lacking)}, which cannot be traded.")
    if extra := [asset for asset in bars.assets if asset not in known]:
        log.warning(f"{whose} does not know {', '.join(extra)}, which are left out.")
    return bars.with_assets(known)
