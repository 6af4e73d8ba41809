import sys

from trl_trading.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
