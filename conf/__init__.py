"""The config groups, which Hydra finds as `pkg://trl_trading.conf`."""
