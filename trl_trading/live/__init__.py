"""Orders for the newest bar, paper accounts, and policies for use elsewhere."""
