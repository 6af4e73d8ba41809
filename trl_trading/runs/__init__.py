"""Making runs: training, resuming and walking forward, and reading many of them back."""
