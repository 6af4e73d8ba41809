"""`walkforward`: retraining and trading forward."""

from pathlib import Path
from typing import Any

from trl_trading.app.assembly import parts
from trl_trading.app.config.compose import Config
from trl_trading.app.stored import folders
from trl_trading.app.stored.policy_folder import EARLIER
from trl_trading.app.work.folds import FILE, TABLE, Walk
from trl_trading.app.work.walking import WalkForward
from trl_trading.evaluation.result import FILES


def command(config: Config, quiet: bool = False, **settings: Any) -> None:
    settings["candidates"] = settings["candidates"] or {parts.make_recipe(config).name: config.loss}
    walk = Walk(**settings)
    folder = Path(config.out or "").expanduser()
    if config.out is not None and (folder / FILE).is_file():
        return WalkForward(config, walk, folder, quiet).run()
    with folders.output(config, "walkforward", ("folds", TABLE, EARLIER, *FILES)) as folder:
        return WalkForward(config, walk, folder, quiet).run()


def in_sweep(config: Config, **settings: Any) -> None:
    command(config, quiet=True, **settings)
