"""Sending the learning curve elsewhere. `curve.csv` is always written."""

import json
import math
import shutil
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

from trl_trading.errors import UserError
from trl_trading.utils.options import checked
from trl_trading.utils.storage import write_json

Row = Mapping[str, float]


class Logger:
    """`logger=csv`, and the base of the others.

    A logger is given only rows that a checkpoint holds, so a resumed run takes none of them back.
    """

    needs: ClassVar[str | None] = None
    sent = 0  # the frames of the last row that it has

    def check(self) -> None:
        if self.needs and find_spec(self.needs) is None:
            raise UserError(
                f"logger={self.needs} needs the package {self.needs}. Install trl-trading with "
                f"its extra [{self.needs}]."
            )

    def open(self, folder: Path, config: dict[str, Any]) -> None:
        """Start, or go on, with the run in `folder`."""

    def publish(self, curve: Sequence[Row]) -> None:
        for row in curve:
            if (frames := int(row["frames"])) > self.sent:
                self.write(frames, {name: v for name, v in row.items() if math.isfinite(v)})
                self.sent = frames

    def write(self, frames: int, figures: Row) -> None:
        """Record one row."""

    def close(self) -> None:
        """Flush and release."""


class TensorBoard(Logger):
    """Event files in the run's `tensorboard` folder. A resumed run writes them anew, whole."""

    needs = "tensorboard"

    def open(self, folder: Path, config: dict[str, Any]) -> None:
        from torchrl.record import TensorboardLogger

        shutil.rmtree(folder / "tensorboard", ignore_errors=True)
        self._logger = TensorboardLogger("tensorboard", str(folder))

    def write(self, frames: int, figures: Row) -> None:
        for name, value in figures.items():
            self._logger.log_scalar(name, value, frames)
        self._logger.experiment.flush()

    def close(self) -> None:
        self._logger.experiment.close()


@checked
@dataclass
class WandB(Logger):
    """Weights & Biases. A resumed run goes on under the same id, after the last row it sent."""

    project: str = "trl-trading"
    offline: bool = False
    needs = "wandb"

    def open(self, folder: Path, config: dict[str, Any]) -> None:
        import wandb
        from torchrl.record import WandbLogger

        self._marker = folder / "wandb.json"
        known = json.loads(self._marker.read_text()) if self._marker.exists() else {}
        self._id, self.sent = known.get("id", uuid.uuid4().hex[:12]), known.get("sent", 0)
        options = {"project": self.project, "offline": self.offline, "config": config}
        try:
            self._logger = WandbLogger(folder.name, save_dir=str(folder), id=self._id, **options)
        except wandb.Error as error:
            raise UserError(
                f"Weights & Biases did not start: {error} Log in, or set logger.offline=true."
            ) from error

    def write(self, frames: int, figures: Row) -> None:
        self._logger.experiment.log(dict(figures), step=frames, commit=True)
        write_json(self._marker, {"id": self._id, "sent": frames})

    def close(self) -> None:
        self._logger.experiment.finish()
