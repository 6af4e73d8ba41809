"""The two executors: the simulator for `orders` and `paper`, and a broker for `trade`."""
