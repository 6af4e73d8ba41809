defaults: [ridge, _self_]

model:
  _target_: sklearn.ensemble.HistGradientBoostingRegressor
  max_iter: 50
  max_depth: 3
