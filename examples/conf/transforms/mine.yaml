defaults: [default, _self_]

peak:
  _target_: custom_transform.below_peak
  length: 20
concentration:
  _target_: custom_transform.Concentration
  weight: 0.1
