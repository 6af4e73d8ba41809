"""A Hydra application of your own, on our config groups.

python app.py loss=sac patience=5
python app.py -m loss=ppo,a2c seed=0,1 hydra.sweep.dir=runs/app
"""

import hydra

import trl_trading as tt
from trl_trading.training import Callback


class EarlyStopping(Callback):
    """Stops once the validation score has not risen for `patience` validations."""

    def __init__(self, patience):
        self.patience = patience

    def on_validation(self, trainer, row):
        scores = [each["valid_score"] for each in trainer.curve]
        if len(scores) - 1 - scores.index(max(scores)) >= self.patience:
            trainer.stop()


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(cfg):
    # `tt.make_env(cfg)` and `tt.make_learner(cfg, env)` give the parts for a loop of your own.
    run = tt.train(cfg, callbacks=[EarlyStopping(cfg.patience)], quiet=True)
    print(f"{run}: {run.info['frames']:,} frames, {tt.load_result(run)}")
    return run.info["valid_score"]  # what a sweeper such as Optuna maximises


if __name__ == "__main__":
    main()
