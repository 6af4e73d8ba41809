"""Checkpoints on disk. Whatever happens during a save, the one before it stays usable."""

import logging
import os
import zipfile
from pathlib import Path
from typing import Any

import torch

from trl_trading.errors import UserError
from trl_trading.utils.storage import FORMAT, check_format, replacing

log = logging.getLogger(__name__)


class Checkpoints:
    """A folder with the two newest, each named by its frames."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._good: Path | None = None  # the newest that is known to be whole

    def save(self, frames: int, state: dict[str, Any]) -> None:
        path = self.folder / f"{frames:012}.pt"
        try:
            self.folder.mkdir(exist_ok=True)
            with replacing(path, ".partial") as file:
                torch.save({"format": FORMAT, **state}, file)
        except (OSError, RuntimeError) as error:  # torch reports a failed write as the latter
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise UserError(
                f"Cannot write a checkpoint in {self.folder} ({cause}). The one before it is "
                "whole. Free some space, then resume."
            ) from error
        if path != self._good:
            for other in set(self.folder.glob("*.pt")) - {path, self._good}:
                other.unlink()
            self._good = path

    def check(self, state: dict[str, Any]) -> None:
        """Save `state`, and raise whatever would keep it from loading."""
        self.save(0, state)
        _read(self._good or self.folder)

    def load(self) -> dict[str, Any] | None:
        """The newest whole checkpoint, on the CPU; None if none was ever written."""
        paths = sorted(self.folder.glob("*.pt"), reverse=True)
        for path in paths:
            try:
                state = _read(path)
            except Exception as error:  # damage can show as nearly anything
                log.warning(f"The checkpoint {path} is damaged ({type(error).__name__}).")
                continue
            check_format(path, state["format"])
            self._good = path
            return state
        if paths:
            raise UserError(
                f"Every checkpoint in {self.folder} is damaged. Restore one from a copy, or delete "
                "them to start the run again."
            )
        return None


def _read(path: Path) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:  # torch does not verify the checksums that it writes
        if archive.testzip() is not None:
            raise zipfile.BadZipFile(path)
    state = torch.load(os.fspath(path), map_location="cpu", weights_only=True)
    return {**state, "format": int(state["format"])}
