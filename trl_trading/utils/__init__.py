"""Plumbing that knows nothing of markets."""
