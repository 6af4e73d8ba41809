"""A run's inputs: composing its config, building its parts, and reading what it stored."""
