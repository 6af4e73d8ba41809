_target_: trl_trading.live.brokers.Ccxt
exchange: binance
live: false
url: null
symbols: null
timeout: 10.0
grace_period: 6.0
