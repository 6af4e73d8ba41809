defaults: [common, _self_]
_target_: trl_trading.data.Files
path: null    # a file, folder or glob; null takes the sample
sample: stocks  # bundled daily stocks, or a random walk: fx by the minute, crypto by the hour, intraday with volume
adjust: true  # put prices and volume on the scale of the adjusted close
stamp: null   # whether times mark a bar's start or its end; null is the start, except for dates that end weeks or months
bar: null     # resample ticks or shorter bars to this length, such as 1min
assets: null  # the assets to keep; null is all
start: null  # leave out the bars before this time
end: null     # leave out the bars after this time; a date includes its whole day
series: null  # a second file, with series such as VIX that belong to no asset
fields: {}    # a file for each further field of the assets, as in data.fields.open=FILE
info: null    # a file with a row for each asset, such as its sector, cost or multiplier
universe: null  # a file of membership spells: asset, start, end
fx: null      # a file of exchange rates: a column for each currency, in units of the account's
values: prices  # what the file holds: prices, returns as fractions, or returns in percent
calendar: null  # an exchange's sessions, holidays and early closes, such as XNYS; or one per asset
repair: true    # apply a column of splits, merge a last quote into its bar and names that differ in case, and make forward-filled prices gaps
drop_suspects: null  # null makes spikes gaps and refuses lasting jumps; true takes jumps for splits; false keeps every bar; or by asset

# For a file that leaves a doubt. The message then says which to set.
columns: {}        # a column's name or number by role, such as {close: Last}
date_format: null  # the format of the timestamps, such as %d/%m/%Y
timezone: null     # the market's time zone, such as America/New_York
decimal: null      # the decimal mark
encoding: null     # the file's text encoding, such as cp1252; null is Unicode
