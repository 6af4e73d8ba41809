"""From typed overrides to a checked `Config`. Nothing here imports torch."""
