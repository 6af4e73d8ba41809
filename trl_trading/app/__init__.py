"""The command line and Hydra: parsing overrides, launching sweeps, and printing."""
