"""The `nnlab` command: argument parsing and printing."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

import jax

import nnlab
from nnlab.cli import check, train


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"nnlab: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A mistake gets one line on standard error."""
    parser = _Parser(prog="nnlab", description=nnlab.__doc__)
    parser.add_argument("--version", action="version", version=f"nnlab {nnlab.__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for module in (train, check):
        name, summary = module.__name__.rpartition(".")[2], module.__doc__
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        return args.run(args)
    except (ValueError, OSError, MemoryError, nnlab.DivergedError, jax.errors.JaxRuntimeError) as e:
        print("nnlab:", " ".join(str(e).split()) or type(e).__name__, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("nnlab: interrupted", file=sys.stderr)
        return 130
