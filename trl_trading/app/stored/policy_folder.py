"""A policy on disk: JSON and safetensors, with all that it needs to act."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save
from tensordict import TensorDict
from torch import Tensor
from torch.nn.parameter import is_lazy
from torchrl.envs import EnvBase, Transform

from trl_trading import storage
from trl_trading.app.assembly import parts
from trl_trading.app.assembly.process import isolated
from trl_trading.app.config.compose import Config, Node
from trl_trading.app.stored import own_code
from trl_trading.envs.wrapping import frozen, pipeline
from trl_trading.errors import UserError
from trl_trading.policies import Networks, Policy, Specs
from trl_trading.policies.ensemble import Ensemble

FORMAT = 1


@dataclass(frozen=True)
class SavedPolicy:
    """A policy folder.

    Attributes:
        config: of the run that trained it.
        market: its data's `assets`, `bar_seconds`, `start`, `valid_start` and `test_start`.
        passed: the classes of the transforms that were passed in Python, after the config's.
        members: for an ensemble, the `loss` node of each.
        code: hashes of the user's own transforms, as they were in training.
    """

    folder: Path
    config: Config
    specs: Specs
    market: dict[str, Any]
    passed: list[str]
    members: list[Node] = field(default_factory=list)
    code: dict[str, str] = field(default_factory=dict)

    @classmethod
    def open(cls, path: str | Path) -> "SavedPolicy":
        """Read a policy folder, or the one in a run folder."""
        folder = Path(path).expanduser()
        if (folder / "policy").is_dir():
            folder = folder / "policy"
        if not (folder / "policy.json").is_file():
            remedy = "Give the folder of one run; of a sweep, `compare` names the one to use"
            if (folder / "config.yaml").exists():
                remedy = "Resume it"
            raise UserError(f"There is no trained policy at {path}. {remedy}.")
        saved = storage.read_json(folder / "policy.json", FORMAT)
        specs = Specs.from_json(saved["specs"])
        described = (saved["market"], saved["passed"], saved.get("members", []))
        return cls(folder, Config(**saved["config"]), specs, *described, saved.get("code", {}))

    def write(self, policy: Policy, env: EnvBase) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        _save(policy.state_dict(), self.folder / "weights.safetensors")
        names = _names(transforms := pipeline(env))
        states = {name: _state(frozen(each)) for name, each in zip(names, transforms, strict=True)}
        _save(
            TensorDict(states).flatten_keys("/").to_dict(), self.folder / "transforms.safetensors"
        )
        content = {"format": FORMAT, "config": vars(self.config), "specs": self.specs.to_json()}
        content |= {"market": self.market, "passed": self.passed, "members": self.members}
        content["code"] = own_code.digests(transforms) | self.code
        storage.write_json(self.folder / "policy.json", content)

    def as_student(self, hidden: Sequence[int]) -> "SavedPolicy":
        """The folder beside this one for a `Student`'s network, which is that of `loss=bc`."""
        network = {"_target_": "trl_trading.policies.MLP", "hidden": list(hidden)}
        config = replace(self.config, policy=network, loss={"_target_": "trl_trading.losses.BC"})
        if self.config.policy.get("feedback"):
            seen = {"feedback": {"_target_": "trl_trading.transforms.Feedback"}}
            config = replace(config, transforms=(config.transforms or {}) | seen)
        return replace(self, folder=self.folder.with_name("student"), config=config)

    def policy(self, specs: Specs | None = None) -> Policy:
        """The network on the CPU, for the specs it was trained on or for others that fit."""
        with isolated():
            built = [
                parts.make_recipe(replace(self.config, loss=loss))
                .build(Networks(specs or self.specs, parts.make_encoder(self.config)))
                .policy
                for loss in self.members or [self.config.loss]
            ]
            policy = Ensemble(built) if self.members else built[0]
            try:
                policy.load_state_dict(_load(self.folder / "weights.safetensors"))
            except RuntimeError as error:
                raise UserError(
                    f"The weights in {self.folder} do not fit the network that its config builds: "
                    f"{str(error).splitlines()[-1].strip()} Restore the class as it was."
                ) from error
        return policy.eval()

    def restore(self, transforms: Sequence[Transform]) -> None:
        """Give new transforms the statistics that were fitted in training."""
        own_code.warn_if_edited(self.code, transforms)
        states: dict[str, Any] = {}
        for key, value in _load(self.folder / "transforms.safetensors").items():
            name, entry, *inner = key.split("/", 2)
            state = states.setdefault(name, {})
            (state.setdefault(entry, {}) if inner else state)[(inner or [entry])[0]] = value
        for name, transform in zip(_names(transforms), transforms, strict=True):
            if name in states:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "VecNorm wasn't initialized")
                    transform.load_state_dict(states.pop(name))
        for name in states:
            raise UserError(
                f"The policy was trained with the statistics of {name.partition('#')[0]}, so that "
                "transform cannot be dropped. Leave it in."
            )


def _names(transforms: Sequence[Transform]) -> list[str]:
    """Names that stay the same when other kinds of transform are added or dropped."""
    kinds = [type(each).__name__ for each in transforms]
    return [f"{kind}#{kinds[:index].count(kind)}" for index, kind in enumerate(kinds)]


def _state(transform: Transform) -> dict[str, Any]:
    return {name: v for name, v in transform.state_dict(keep_vars=True).items() if not is_lazy(v)}


def _save(state: dict[str, Any], path: Path) -> None:
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
    with storage.replacing(path) as file:
        file.write(save({key: v.detach().cpu().clone().contiguous() for key, v in tensors.items()}))


def _load(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from error
