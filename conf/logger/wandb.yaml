_target_: trl_trading.training.WandB
project: trl-trading  # the project's name at Weights & Biases
offline: false  # write to the run folder, and send nothing
