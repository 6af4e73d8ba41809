import sys

from trl_trading.app.cli import main

if __name__ == "__main__":
    sys.exit(main())
