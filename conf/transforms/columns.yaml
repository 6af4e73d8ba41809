columns:  # left out while there are no names
  _target_: trl_trading.transforms.Columns
  names: ${data.features}  # the columns of the data to show
normalize:
  _target_: trl_trading.transforms.Normalize
  clip: 5.0
