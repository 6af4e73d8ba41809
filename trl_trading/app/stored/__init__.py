"""Run folders and policy folders: choosing, writing and opening them."""
