"""From a resolved config to the objects that it describes. Nothing here needs Hydra."""
