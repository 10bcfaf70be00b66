"""The options that say how a file is written, and the checks on where output goes."""

import argparse
from pathlib import Path
from typing import Any

from nnlab.io import files


def _header(text: str) -> int | bool:
    if text.lower() != "none" and not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"expected a line number from 1, or none; got {text!r}")
    return text.lower() != "none" and int(text)


def add_arguments(group: Any) -> None:
    group.add_argument(
        "--header", type=_header, metavar="LINE", help="its line, or none (default: found)"
    )
    group.add_argument(
        "--decimal", choices=[".", ","], metavar="MARK", help=". or , (default: found)"
    )


def options(args: argparse.Namespace) -> dict[str, Any]:
    return {"header": args.header, "decimal": args.decimal}


def check_outputs(outputs: list[str | None], inputs: list[str | None]) -> None:
    """Before any work: each output can be written, and would replace no other file of this run."""
    taken = [Path(path).resolve() for path in inputs if path]
    for path in filter(None, outputs):
        if Path(path).resolve() in taken:
            raise ValueError(f"{path} is named twice, so writing it would lose data; pick another")
        files.check_writable(path)
        taken.append(Path(path).resolve())
