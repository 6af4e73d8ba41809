_target_: trl_trading.live.brokers.Alpaca
live: false
url: null
symbols: null
timeout: 10.0
grace_period: 1.0
