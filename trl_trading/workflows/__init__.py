"""The work behind each command. Objects go in and come out, and nothing is printed."""
