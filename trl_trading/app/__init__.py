"""The command line and Hydra: from a config to plain objects, and run folders."""
