# What every action scheme shares. docs/market-model.md has the details.
num_envs: 256    # accounts that train side by side
decide_every: 1  # bars between decisions, or a duration such as 1h, or 1w or 1M for each week's or month's end

episode_bars: null  # of a training episode; null is 252 decisions
start_days: null    # the weekdays that episodes start on
start_at: null      # the time of day that they start at, or open
max_gap: null       # leave out episodes with a longer wait between two bars

cash: 100000.0   # at the start
holdings: null   # units held at the start, by asset
fill: next_open  # the price that orders fill at

fee: 0.001              # commission, as a fraction of traded value, on each side
sell_fee: null          # the commission on sales, if it differs
min_fee: 0.0            # the least commission on a fill
spread: 0.0             # the full quoted spread as a fraction of price, or a column
impact: 0.0             # a fill's cost, as a fraction, if it took all of a bar's volume
max_volume_share: null  # the most of a bar's volume that one fill takes

short: false             # allow short positions
leverage: 1.0            # the most gross exposure over equity
maintenance_margin: 0.0  # liquidate when equity falls to this fraction of gross exposure

futures: false           # positions need margin and are settled daily; no loan pays for them
roll_cost: 0.0           # of futures: yearly, on the value of positions

max_net: null            # the most that long and short weights may differ by
max_beta: null           # the most beta, of either sign, to the equal-weight universe
beta_bars: null          # that betas are estimated from; null is 252
max_group: {}            # the most net weight of each group, as in env.max_group.sector=0.05
target_volatility: null  # scale the book up or down to this yearly volatility
volatility_bars: null    # that volatility is estimated from; null is 60

lot_size: null           # orders are multiples of this; null trades fractions
multiplier: 1.0          # units of the asset in one contract
min_trade: 0.0           # drop orders that are worth less
no_trade_band: 0.0       # drop orders that are worth less than this fraction of equity

cash_rate: 0.0      # yearly interest on cash, or a series
loan_rate: 0.0      # yearly interest on loans, or a series
short_rate: 0.0     # yearly interest on the proceeds of short sales, or a series
borrow_rate: 0.0    # yearly, on the value of shorts
funding_rate: 0.0   # paid by longs to shorts in each funding period, or a column
funding_hours: 8.0  # the length of that period

delist_after: 20     # missing bars after which a position is closed out
delist_haircut: 0.0  # the fraction of its value that is lost then

timezone: null         # the clock of the keys with a time or a day; null is the data's own
session: null          # hold and trade only within these hours, such as 09:30-16:00
flatten_at: null       # hold nothing across this time of day
max_drawdown: null     # end the account at this fall from its peak
profit_target: null    # end the account at this gain
max_turbulence: null   # hold nothing while turbulence is at or above this
turbulence_bars: null  # that turbulence looks back on; null is 252
