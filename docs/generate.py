"""Write the tables of the manual that come from the code: `python -m docs.generate`."""

import re
from pathlib import Path

import trl_trading as tt
from trl_trading.app import parts
from trl_trading.app.config import CONF, Config
from trl_trading.policies import Specs

PAGE = Path(__file__).parent / "learning.md"
SCHEMES = ("weights", "shares", "positions", "signals", "brackets")
ENVS = {f"`{scheme}`": (f"env={scheme}", "data=noise", "data.bars=400") for scheme in SCHEMES}
ENVS["gym, continuous"] = ("env=gym", "env.id=Pendulum-v1")
ENVS["gym, discrete"] = ("env=gym", "env.id=CartPole-v1")


def compatibility():
    """Ask each loss and each policy whether it takes each env."""
    envs = [tt.make_env(tt.compose(*chosen, "env.num_envs=1")) for chosen in ENVS.values()]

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
            rows.append([f"`{option}`", *(cell(group, config, env) for env in envs)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def page():
    block = r"(?s)(?<=<!-- generated -->\n).*(?=<!-- end -->)"
    return re.sub(block, f"\n{compatibility()}\n\n", PAGE.read_text(encoding="utf-8"))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
