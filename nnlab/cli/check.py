"""Check every shipped layer, loss and penalty on this device."""

import argparse
import json

from nnlab.studies.library import check_library


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object instead")


def run(args: argparse.Namespace) -> int:
    report = check_library()
    summary = {"verdict": report.verdict, "device": report.notes[0], "rows": report.records()}
    print(json.dumps(summary) if args.json else report)
    return 0 if report else 1
