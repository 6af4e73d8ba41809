window:
  _target_: trl_trading.transforms.ReturnWindow
  size: 8  # the number of past returns that the policy observes for each asset
indicators:
  _target_: trl_trading.transforms.Indicators
  names: [macd, rsi_14, close_60_sma, volatility_20]  # the technical indicators, by their stockstats names
  scale_free: true
columns:  # left out while there are no names
  _target_: trl_trading.transforms.Columns
  names: ${data.features}  # the columns of the data to show
account:
  _target_: trl_trading.transforms.AccountState
normalize:
  _target_: trl_trading.transforms.Normalize
  clip: 5.0
reward:
  _target_: trl_trading.transforms.LogReturn
  scale: 100.0  # what the reward is multiplied by
