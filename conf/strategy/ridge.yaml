_target_: trl_trading.strategies.Forecast
model:
  _target_: sklearn.linear_model.Ridge
horizon: 5
neutral: false
position_volatility: 0.2
