"""Showing results: tables, charts, the HTML report, and rendered episodes."""
