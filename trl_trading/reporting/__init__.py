"""Showing results: tables, charts, the HTML report, and rendered episodes."""

from trl_trading.reporting.blocks import Chart, KeyFigures, Notice, Section, Table, Text
from trl_trading.reporting.report import Report

__all__ = ["Chart", "KeyFigures", "Notice", "Report", "Section", "Table", "Text"]
