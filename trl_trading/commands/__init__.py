"""The commands. Each module has one, which is both `tt.NAME` and `trl-trading NAME`."""

PYTHON_ONLY = ("bars", "transforms", "callbacks", "quiet")  # arguments that the shell cannot give
