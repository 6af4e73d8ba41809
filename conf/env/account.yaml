# What every action scheme shares. docs/market-model.md explains each key.
num_envs: 256
decide_every: 1

episode_bars: null
start_days: null
start_at: null
max_gap: null

cash: 100000.0
holdings: null
fill: next_open

fee: 0.001
sell_fee: null
min_fee: 0.0
spread: 0.0
impact: 0.0
max_volume_share: null

short: false
leverage: 1.0
maintenance_margin: 0.0
lot_size: null
multiplier: 1.0
min_trade: 0.0
no_trade_band: 0.0

cash_rate: 0.0
loan_rate: 0.0
borrow_rate: 0.0
funding_rate: 0.0
funding_hours: 8.0

delist_after: 20
delist_haircut: 0.0

flatten_at: null
max_drawdown: null
profit_target: null
max_turbulence: null
turbulence_bars: null
