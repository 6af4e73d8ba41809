"""Write the files that come from the code: `python -m docs.generate`."""

import inspect
import json
import pkgutil
import re
from functools import cache
from pathlib import Path

from omegaconf import OmegaConf
from pydantic import ConfigDict, TypeAdapter

import trl_trading as tt
from docs import reference
from trl_trading import envs, transforms
from trl_trading.data.bars import DataSource
from trl_trading.experiment.build import ACCOUNT_PARTS, Rounding, make_algorithm, make_encoder
from trl_trading.experiment.config import CONF, Config
from trl_trading.experiment.data import DataOptions
from trl_trading.policies import Specs


def _rounding(rounding: Rounding = "nearest"): ...


_CONSTRAINTS = (
    transforms.ExposureLimits.__init__,
    transforms.VolatilityScaling.__init__,
    _rounding,
)
REFERENCE = Path(__file__).with_name("reference.md")
SCHEMES = ("weights", "risk", "shares", "positions", "signals", "brackets")
ENVS = {f"`{scheme}`": (f"env={scheme}", "data=noise", "data.bars=400") for scheme in SCHEMES}
ENVS["`execution`"] = ("env=execution",)
ENVS["gym, continuous"] = ("env=gym", "env.id=Pendulum-v1")
ENVS["gym, discrete"] = ("env=gym", "env.id=CartPole-v1")


def compatibility():
    """Ask each loss and each policy whether it takes each env."""
    made = [tt.make_env(tt.compose(*chosen, "env.num_envs=1")) for chosen in ENVS.values()]

    def cell(group, config, env):
        try:
            if group == "loss":
                make_algorithm(config).check(env)
            else:
                make_encoder(config)(Specs.of(env))
        except tt.UserError:
            return "no"
        return "yes"

    rows = [["", *ENVS], ["---"] * (len(ENVS) + 1)]
    for group in ("loss", "policy"):
        for option in sorted(f"{group}={file.stem}" for file in (CONF / group).glob("*.yaml")):
            config = Config.of(tt.compose(option))
            rows.append([f"`{option}`", *(cell(group, config, env) for env in made)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def schemas(*classes):
    """Pydantic's core schema of each option, where that is plain data."""
    found = {}
    for name, option in (p for cls in classes for p in inspect.signature(cls).parameters.items()):
        if name in ("self", "specs", "period", "parents") or option.kind in (
            option.VAR_POSITIONAL,
            option.VAR_KEYWORD,
        ):
            continue
        adapter = TypeAdapter(option.annotation, config=ConfigDict(arbitrary_types_allowed=True))
        try:
            found[name] = json.loads(json.dumps(_bare(adapter.core_schema)))
        except TypeError:
            found[name] = None
    return found


def _bare(schema):
    if isinstance(schema, dict):
        return {key: _bare(value) for key, value in schema.items() if key != "metadata"}
    return list(map(_bare, schema)) if isinstance(schema, list) else schema


def with_defaults(path):
    """The text of a config option, with each key at its constructor's default."""
    node, text = OmegaConf.to_container(OmegaConf.load(path)), path.read_text(encoding="utf-8")
    if path.stem == "account":
        classes = [envs.AccountConfig, envs.RandomEpisodes]
    elif path.stem == "common":
        classes = [DataOptions]
    else:
        nodes = [each for each in (node, *node.values()) if isinstance(each, dict)]
        classes = [
            pkgutil.resolve_name(n["_target_"]) for n in nodes if n.get("_target_", "???") != "???"
        ]
        classes = [each for each in classes if each.__module__.startswith("trl_trading")]
    written = {}
    for cls in classes:
        for key, option in inspect.signature(cls.__init__).parameters.items():
            if isinstance(option.default, int | float | str | tuple | None):
                written[key] = option.default

    def line(found):
        indent, key, value, comment = found.groups("")
        if key in written and "${" not in value:
            wanted = list(written[key]) if isinstance(written[key], tuple) else written[key]
            if OmegaConf.to_container(OmegaConf.create(f"a: {value}"))["a"] != wanted:
                value = json.dumps(wanted).replace('"', "")
        return f"{indent}{key}: {value}{comment}"

    return re.sub(r"(?m)^( *)(\w+): (\S.*?)( +#.*)?$", line, text)


@cache
def _with_those_beside(cls):
    if issubclass(cls, envs.ActionScheme):
        return schemas(cls.__init__, envs.TradingEnv.__init__, *ACCOUNT_PARTS, *_CONSTRAINTS)
    return schemas(cls.__init__, *([DataOptions] if issubclass(cls, DataSource) else []))


def files():
    # These two are other markets with other values, which are their whole point.
    options = [
        f
        for group in reference.GROUPS
        for f in CONF.glob(f"{group}/*.yaml")
        if f.stem not in ("noise", "correlated")
    ]
    page = f"{reference.page(_with_those_beside)}\n## What goes with what\n\n{compatibility()}\n"
    return {REFERENCE: page} | {path: with_defaults(path) for path in options}


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text, encoding="utf-8")
