"""The `trl-trading` command. It imports little, so that `--help` answers at once."""

import argparse
import atexit
import gc
import logging
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from trl_trading.cli.usage import COMMANDS, usage
from trl_trading.errors import Stopped, UserError


class _Once(logging.Filter):
    """Drops repeated log messages, since a command loads its data and env several times."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        is_new = record.getMessage() not in self._said
        self._said.add(record.getMessage())
        return is_new


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See trl-trading --help.")


def _unfreeze_for_triton() -> None:
    """Triton, which CUDA builds of torch load, lists frozen objects as leaks when Python exits.

    Freeing them takes a second or two, so other builds are spared that.
    """
    if "triton" in sys.modules:
        gc.unfreeze()


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("command", nargs="?", choices=COMMANDS)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("--version", action="store_true")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("--config")
    parser.add_argument("--cfg", choices=("job", "hydra", "all"))
    try:
        args = parser.parse_intermixed_args(argv)
        if args.version:
            print(f"trl-trading {version('trl-trading')}")
            return 0
        if args.help or args.command is None:
            print(usage(args.command), file=sys.stdout if args.help else sys.stderr)
            return 0 if args.help else 2
        notes = logging.StreamHandler()
        notes.addFilter(_Once())
        logging.basicConfig(format="Note: %(message)s", handlers=[notes])
        options = {"--config": args.config, "--config-dir": args.config_dir}
        words = [*args.overrides, *(f"{flag}={value}" for flag, value in options.items() if value)]
        if is_whole_process := argv is None:
            gc.disable()  # or it would walk the libraries' million objects again and again
        from trl_trading.cli.typos import refuse_typos

        if not args.multirun:
            refuse_typos(args.command, words)
        from trl_trading.cli.launch import launch, load_command

        load_command(args.command)
        if is_whole_process:
            gc.freeze()
            gc.set_threshold(50_000)
            gc.enable()
            atexit.register(_unfreeze_for_triton)
        return launch(args.command, words, args.multirun, args.cfg)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:
        return 141
    except OSError as error:
        print(f"error: {error}. Check the path, its permissions and free space.", file=sys.stderr)
        return 2
    except Stopped as stopped:
        print(f"Stopped. {stopped}", file=sys.stderr)
        return 128 + stopped.signal
    except KeyboardInterrupt:
        return 130
