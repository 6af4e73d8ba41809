"""A module for each command, whose `command` takes the config and the arguments in `usage`."""
