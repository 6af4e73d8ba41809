_target_: trl_trading.strategies.Cash
