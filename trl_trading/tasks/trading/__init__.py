"""Trading a market: its periods, audits, baselines, walk-forward accounts and selection."""
