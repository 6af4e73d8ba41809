"""One description of a result, from which both the terminal's text and the HTML page are built."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trl_trading.reporting.blocks import Block, Section
from trl_trading.reporting.html import render_page
from trl_trading.utils import storage


@dataclass(frozen=True)
class Report:
    """What a command found.

    Attributes:
        headline: the main figures, the verdict and its warnings. The page starts with them, and
            the terminal ends with them.
    """

    title: str
    headline: Sequence[Block] = ()
    sections: Sequence[Section] = ()

    def write(self, path: Path, *appendix: Section) -> None:
        """Write the page as one HTML file that opens offline."""
        sections = [*self.sections, *appendix]
        storage.write_text(path, render_page(self.title, self.headline, sections))

    def terminal_sections(self) -> list[Section]:
        """Return the sections that the terminal prints, in its order."""
        shown = sorted((s for s in self.sections if s.blocks), key=lambda s: not s.is_preface)
        return [*shown, Section("", self.headline)] if self.headline else shown
