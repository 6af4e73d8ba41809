"""A picture of a market's episode so far."""

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

from trl_trading.data import Bars

_NAMED_ASSETS = 10


class EpisodeRenderer:
    def __init__(self, bars: Bars) -> None:
        self.bars = bars
        self._closes: list[tuple[int, float, np.ndarray]] = []

    def add(self, row: int, equity: float, weights: np.ndarray, is_first: bool) -> None:
        if is_first:
            self._closes.clear()
        self._closes.append((row, equity, weights))

    def draw(self) -> np.ndarray:
        """Draw prices, weights and equity as a `[480, 640, 3]` uint8 image."""
        rows, equity, weights = map(np.array, zip(*self._closes, strict=True))
        close = self.bars["close"].iloc[rows]
        figure = Figure((6.4, 4.8), 100, layout="constrained")
        panels = {
            "Price, from 1": close / close.bfill().iloc[0],
            "Weight": weights,
            "Equity": equity,
        }
        axes = figure.subplots(len(panels), sharex=True)
        for panel, (name, values) in zip(axes, panels.items(), strict=True):
            panel.plot(close.index, values, linewidth=1, marker="." if len(rows) == 1 else "")
            panel.set_ylabel(name)
            panel.ticklabel_format(axis="y", useOffset=False)
        axes[-1].lines[0].set_color("black")
        axes[-1].xaxis.set_major_locator(ticks := AutoDateLocator(minticks=2, maxticks=9))
        axes[-1].xaxis.set_major_formatter(ConciseDateFormatter(ticks))
        names = list(self.bars.assets[:_NAMED_ASSETS])
        legend = figure.legend(axes[0].lines[: len(names)], names, loc="outside right upper")
        for text in legend.get_texts():
            text.set_parse_math(False)
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        return np.asarray(canvas.buffer_rgba())[..., :3].copy()
