"""From a `Config` to the bars, env and learner that it describes."""
