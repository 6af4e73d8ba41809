# What every action scheme shares. docs/market-model.md has the details.
# A cost, a rate, lot_size or multiplier that is null takes the data's column of that name, if any.
num_envs: 256    # the number of parallel accounts in training
decide_every: 1  # bars between decisions, or a duration such as 1h, or 1w or 1M for each week's or month's end

episode_bars: null  # the length of a training episode, in bars; null is 252 decisions
start_days: null    # the weekdays that episodes start on
start_at: null      # the time of day that episodes start at, or open
max_gap: null       # leave out episodes with a longer gap between two bars

cash: 100000.0   # the starting cash
currency: null   # the account's currency; null is the assets' own, or USD with data.fx
holdings: null   # real shares held at the start, by asset
fill: next_open  # the price that orders fill at

order_type: market  # market, or limit orders that last one bar
limit_offset: 0.0   # how far a limit lies on the passive side of the deciding close, as a fraction
maker_fee: null     # the commission on a fill at its limit, which may be negative; null is the usual fee
tick_size: null     # limit prices are multiples of this, in real prices

fee: null               # commission, as a fraction of traded value, on each side; null is 0.001
sell_fee: null          # the commission on sales, if it differs
min_fee: 0.0            # the minimum commission on a fill
spread: null            # the full quoted spread as a fraction of price, or a column
impact: 0.0             # square-root market impact: the cost, as a fraction, of trading a bar's whole volume
max_volume_share: null  # the participation limit: the largest fraction of a bar's volume that one fill takes

short: false             # allow short positions
leverage: 1.0            # the maximum gross exposure, over equity
maintenance_margin: 0.0  # liquidate when equity falls to this fraction of gross exposure

futures: false           # positions need margin and are settled daily; no loan pays for them
roll_cost: null          # the annual cost of rolling futures, as a fraction of notional value

max_net: null            # the maximum absolute net exposure
max_beta: null           # the maximum absolute beta to the equal-weight universe
beta_bars: null          # the look-back for betas, in bars; null is 252
max_group: {}            # the maximum net exposure of each group, as in env.max_group.sector=0.05
target_volatility: null  # scale the portfolio up or down to this annual volatility
volatility_bars: null    # the look-back for volatility, in bars; null is 60

lot_size: null           # orders are multiples of this many real shares; 0 trades fractions
rounding: nearest        # nearest rounds each position alone; tracking holds the lots that best track the portfolio
multiplier: null         # units of the asset in one contract
min_trade: 0.0           # drop orders that are worth less than this amount
no_trade_band: 0.0       # drop orders that are worth less than this fraction of equity

cash_rate: null     # the annual interest rate on cash, or the name of a series
loan_rate: null     # the same on margin loans; null is the cash rate plus 0.015, or 0.05 without one
short_rate: null    # the annual interest rate on short proceeds, or the name of a series
borrow_rate: null   # the annual borrow fee, on the value of shorts; null is 0.005
funding_rate: null  # the rate that longs pay to shorts in each funding period, or a column
funding_hours: null  # the length of a funding period, in hours; null is 8, or what a file's times show
rate_unit: null     # fraction or percent: the unit of a series of interest rates; null tells it from the values
check_rates: true   # refuse a cost or a rate that looks like a percentage, and funding that starts late

delist_after: 20     # missing bars after which a position is closed out
delist_haircut: 0.0  # the fraction of a position's value that is lost in a delisting

timezone: null         # the time zone of session, flatten_at, start_at and start_days; null is the market's
session: null          # hold and trade only within these hours, such as 09:30-16:00
flatten_at: null       # close all positions by this time of day
max_drawdown: null     # stop trading at this drawdown
profit_target: null    # stop trading at this return
max_turbulence: null   # hold cash while the turbulence index is at or above this
turbulence_bars: null  # the look-back for the turbulence index, in bars; null is 252
