"""`export`: a policy for use without this package."""

from trl_trading import storage
from trl_trading.app import console
from trl_trading.app.assembly.process import isolated
from trl_trading.app.config.compose import Config
from trl_trading.app.stored import folders, restore
from trl_trading.app.work import desks
from trl_trading.live import export


def command(config: Config, run: str | None) -> None:
    saved = desks.open_policy(run)
    specs, trained = saved.specs, saved.config
    action = (
        {"choices": specs.choices} if specs.discrete else {"low": specs.low, "high": specs.high}
    )
    described = {
        "action": action,
        "assets": saved.market.get("assets"),
        "bar_seconds": saved.market.get("bar_seconds"),
        "env": trained.env,
        "transforms": trained.transforms,
    }
    with folders.output(config, "export", export.FILES) as folder, isolated():
        plain = export.Plain(saved.policy(), restore.restored_transforms(saved, trained))
        with storage.staging(folder) as stage:
            export.export(plain, stage, described)
    console.say(f"Inputs: {', '.join(plain.inputs)}. Outputs: {', '.join(plain.outputs)}.")
    console.say(f"Wrote {', '.join(export.FILES)} in {folder}.")
