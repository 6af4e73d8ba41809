_target_: trl_trading.tasks.ExecutionTask
