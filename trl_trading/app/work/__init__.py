"""What the commands share: a run, a back-test, a walk-forward, a desk and a trial."""
