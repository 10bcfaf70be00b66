"""The `nnlab` command: argument parsing and printing."""

import argparse
import contextlib
import gc
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import jax

import nnlab
from nnlab.cli import bench, cache, check, predict, reading, train

_MISTAKES = (ValueError, OSError, MemoryError, ImportError, jax.errors.JaxRuntimeError)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"nnlab: {message} (see {self.prog} --help)\n")


def process() -> NoReturn:
    """`main`, as a process of its own."""
    gc.freeze()
    gc.set_threshold(50_000)  # tracing makes many objects, and next to no garbage
    status = main()
    # An orderly exit is slow to free the programs, and crashes if one is still being compiled.
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(status)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A mistake gets one line on standard error."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # reports hold δ, and CSV holds users' labels
        sys.stdout.reconfigure(encoding="utf-8")
    parser = _Parser(prog="nnlab", description=nnlab.__doc__)
    parser.add_argument("--version", action="version", version=f"nnlab {nnlab.__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for module in (train, predict, check, bench):
        name, summary = module.__name__.rpartition(".")[2], module.__doc__
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        # A Python caller keeps its JAX settings, and the other commands test the compiler.
        is_cached = argv is None and args.run in (train.run, predict.run)
        with cache.on_disk() if is_cached else contextlib.nullcontext():
            status = args.run(args)
        sys.stdout.flush()  # here, where a full disk gets its message
        return status
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except _MISTAKES as error:
        message = " ".join(map(str.strip, reading.with_flags(str(error)).splitlines()))
        print("nnlab:", message or type(error).__name__, file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        print("nnlab: interrupted", *interrupt.args, file=sys.stderr, flush=True)
        return 130
