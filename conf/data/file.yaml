defaults: [common, _self_]
_target_: trl_trading.data.Files
path: null    # a file, folder or glob; null is the bundled sample
adjust: true  # put prices and volume on the scale of the adjusted close
stamp: start  # whether the file's times mark a bar's start or its end
