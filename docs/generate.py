"""Write the files that come from the code: `python -m docs.generate`."""

import inspect
import json
import re
from functools import cache
from pathlib import Path

from pydantic import ConfigDict, TypeAdapter
from torchrl.envs import Transform

import trl_trading as tt
from docs import reference
from trl_trading import data, envs, losses, policies, training, transforms
from trl_trading.app.assembly import parts, sources
from trl_trading.app.config import precheck
from trl_trading.app.config.compose import CONF, Config
from trl_trading.data.source import Source
from trl_trading.policies import Specs
from trl_trading.training.collectors import Collection
from trl_trading.training.loggers import Logger

PAGE = Path(__file__).parent / "learning.md"
REFERENCE = PAGE.with_name("reference.md")
SCHEMES = ("weights", "shares", "positions", "signals", "brackets")
ENVS = {f"`{scheme}`": (f"env={scheme}", "data=noise", "data.bars=400") for scheme in SCHEMES}
ENVS["gym, continuous"] = ("env=gym", "env.id=Pendulum-v1")
ENVS["gym, discrete"] = ("env=gym", "env.id=CartPole-v1")


def compatibility():
    """Ask each loss and each policy whether it takes each env."""
    made = [tt.make_env(tt.compose(*chosen, "env.num_envs=1")) for chosen in ENVS.values()]

    def cell(group, config, env):
        try:
            if group == "loss":
                parts.make_recipe(config).check(env)
            else:
                parts.make_encoder(config)(Specs.of(env))
        except tt.UserError:
            return "no"
        return "yes"

    rows = [["", *ENVS], ["---"] * (len(ENVS) + 1)]
    for group in ("loss", "policy"):
        for option in sorted(f"{group}={file.stem}" for file in (CONF / group).glob("*.yaml")):
            config = Config.of(tt.compose(option))
            rows.append([f"`{option}`", *(cell(group, config, env) for env in made)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def page():
    block = r"(?s)(?<=<!-- generated -->\n).*(?=<!-- end -->)"
    return re.sub(block, f"\n{compatibility()}\n\n", PAGE.read_text(encoding="utf-8"))


def schemas(*classes):
    """Pydantic's core schema of each option, where that is plain data."""
    found = {}
    for name, option in (p for cls in classes for p in inspect.signature(cls).parameters.items()):
        if name in ("self", "specs") or option.kind in (option.VAR_POSITIONAL, option.VAR_KEYWORD):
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


def options():
    """What `trl_trading.app.config.precheck` reads, a part to a line."""
    own = schemas(envs.TradingEnv.__init__)
    account = {n: own[n] for n in ("num_envs", "decide_every")} | schemas(*parts.ACCOUNT_PARTS)
    table = {"account": {"options": account}, "use": {"options": schemas(sources.DataUse)}}
    kinds = (losses.Recipe, losses.Term, policies.Encoder, Collection, Logger, Transform, envs.Gym)
    shared = {envs.ActionScheme: "account", Source: "use"} | dict.fromkeys(kinds)
    for module in data, envs, losses, policies, training, transforms:
        for name in module.__all__:
            cls = getattr(module, name)
            for kind, beside in shared.items():
                if inspect.isclass(cls) and issubclass(cls, kind) and not inspect.isabstract(cls):
                    taken = schemas(cls.__init__)
                    table[f"{module.__name__}.{name}"] = {"beside": beside, "options": taken}
    lines = (f"{json.dumps(name)}: {json.dumps(part)}" for name, part in table.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


@cache
def _with_those_beside(cls):
    if issubclass(cls, envs.ActionScheme):
        return schemas(cls, envs.TradingEnv.__init__, *parts.ACCOUNT_PARTS)
    return schemas(cls.__init__, *[sources.DataUse] * issubclass(cls, Source))


def files():
    return {precheck.FILE: options(), PAGE: page(), REFERENCE: reference.page(_with_those_beside)}


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text, encoding="utf-8")
