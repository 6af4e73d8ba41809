"""A policy on disk: JSON and safetensors, with all that it needs to act."""

import hashlib
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tensordict import TensorDict
from torch import Tensor
from torch.nn.parameter import is_lazy
from torchrl.envs import EnvBase, Transform

from trl_trading import storage
from trl_trading.artifacts.code import code_digests, config_parts, named_parts, refuse_edits
from trl_trading.config.builders import make_algorithm, make_encoder
from trl_trading.config.schema import Config, Node
from trl_trading.envs.transformed import frozen_clone, load_state, pipeline
from trl_trading.errors import UserError
from trl_trading.policies import Networks, Policy, Specs
from trl_trading.policies.module import ModuleDescription, ModulePolicy
from trl_trading.policies.policy import Ensemble, TrainingRecord
from trl_trading.process import isolated

FORMAT = 2  # which has a `module`, a strategy or `speeds`. Other policies are written as format 1.
BEFORE_REFIT = "before_refit"  # in a run folder: the policy that the validation result is of
EARLIER_POLICIES = "earlier_policies"  # in a run folder: policies replaced by further training
WEIGHTS = "weights.safetensors"


@dataclass(frozen=True)
class SavedPolicy:
    """A policy folder.

    Attributes:
        config: the config of the run that trained the policy.
        market: its data's `assets`, `bar_seconds`, `start`, `valid_start`, `test_start`, and the
            `seed` of a synthetic market. A strategy's also says whether it `is_fitted`.
        passed: the classes of the transforms that were passed in Python, after the config's.
        members: for an ensemble, the `loss` node of each.
        speeds: each network's `Policy.speed`; empty if all trade at full speed.
        code: digests of the user's own parts, as they were in training.
        module: for a policy from `save_run`, how it is built and what it reads.
        warnings: those raised before and during training; None if the folder does not record them.
    """

    folder: Path
    config: Config
    specs: Specs
    market: dict[str, Any]
    passed: list[str]
    members: list[Node] = field(default_factory=list)
    code: dict[str, str] = field(default_factory=dict)
    warnings: Sequence[str] | None = None
    module: ModuleDescription | None = None
    speeds: list[float] = field(default_factory=list)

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
        saved = storage.read_json(file := folder / "policy.json", FORMAT)
        with storage.reading(file):
            config, specs = Config(**saved["config"]).upgraded(), Specs.from_json(saved["specs"])
            if market := dict(saved["market"]):
                market |= {key: market[key] for key in ("assets", "bar_seconds", "test_start")}
            later: dict[str, Any] = {
                key: saved[key] for key in ("members", "code", "warnings", "speeds") if key in saved
            }
            if "module" in saved:
                later["module"] = ModuleDescription.from_json(saved["module"])
            return cls(folder, config, specs, market, list(saved["passed"]), **later)

    @property
    def record(self) -> TrainingRecord:
        seed = self.market.get("seed", self.config.data.get("seed"))
        end = self.market.get("test_start") if self.market.get("is_fitted", True) else None
        return TrainingRecord(end, seed, tuple(self.warnings or ()))

    @property
    def digest(self) -> str:
        """A hash of the weights, by which a paper account identifies its policy."""
        with storage.reading(self.folder / WEIGHTS):
            return hashlib.sha256((self.folder / WEIGHTS).read_bytes()).hexdigest()

    def earlier(self, digest: str) -> "SavedPolicy | None":
        """Find the policy with this digest among those that further training has replaced."""
        folder = self.folder.parent / EARLIER_POLICIES / digest[:16]
        return self.open(folder) if folder.is_dir() else None

    def write(self, policy: Policy, env: EnvBase) -> None:
        """Write the folder atomically. A replaced policy is kept for its paper accounts."""
        home, name = self.folder.parent, self.folder.name
        if name == "policy" and (self.folder / WEIGHTS).is_file():
            kept = self.digest[:16]
            with storage.staging(home / EARLIER_POLICIES, [kept]) as stage:
                shutil.copytree(self.folder, stage / kept)
        with storage.staging(home, [name]) as stage:
            (stage / name).mkdir()
            self._write(stage / name, policy, env)

    def _write(self, folder: Path, policy: Policy, env: EnvBase) -> None:
        _save(policy.state_dict(), folder / WEIGHTS)
        names = _names(transforms := pipeline(env))
        states = {
            name: _state(frozen_clone(each)) for name, each in zip(names, transforms, strict=True)
        }
        _save(TensorDict(states).flatten_keys("/").to_dict(), folder / "transforms.safetensors")
        parts = [*map(type, transforms), *config_parts(self.config), *self._rebuilders()]
        code = code_digests(parts) | self.code
        speeds = [each.speed for each in policy.networks]
        replace(self, code=code, speeds=speeds if min(speeds) < 1 else []).write_description(folder)

    def write_description(self, folder: Path) -> None:
        """Write `policy.json` into `folder`."""
        version = FORMAT if self.module or self.config.strategy or self.speeds else 1
        content = {"format": version, "config": vars(self.config), "specs": self.specs.to_json()}
        content |= {"market": self.market, "passed": self.passed, "members": self.members}
        content["code"] = self.code
        if self.speeds:
            content["speeds"] = self.speeds
        if self.module is not None:
            content["module"] = vars(self.module)
        storage.write_json(folder / "policy.json", content | {"warnings": self.warnings})

    def as_student(self, hidden: Sequence[int]) -> "SavedPolicy":
        """Describe the sibling folder for a `Student`'s network, with the config of `loss=bc`."""
        network = {"_target_": "trl_trading.policies.MLP", "hidden": list(hidden)}
        config = replace(self.config, policy=network, loss={"_target_": "trl_trading.losses.BC"})
        if self.config.policy.get("feedback"):
            seen = {"feedback": {"_target_": "trl_trading.transforms.Feedback"}}
            config = replace(config, transforms=(config.transforms or {}) | seen)
        return replace(self, folder=self.folder.with_name("student"), config=config)

    def policy(self, specs: Specs | None = None) -> Policy:
        """Load the network on the CPU, for its training specs or for compatible `specs`."""
        losses = self.members or [self.config.loss]
        # What a loss optimises no longer matters, but one that has its own `build` makes the actor.
        builders = [
            kind
            for kind in named_parts(*losses)
            if hasattr(kind, "build") and not kind.build.__module__.startswith("trl_trading.")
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
