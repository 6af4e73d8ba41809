"""The shell: it parses a command line, calls one command or sweeps it, and prints."""
