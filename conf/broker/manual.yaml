_target_: trl_trading.live.brokers.Manual
fills: null
orders: null
