"""Agents that follow a rule or a file instead of a trained network."""
