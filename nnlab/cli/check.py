"""Check every shipped layer, loss and penalty on this device."""

import argparse
import json
from typing import Any

from nnlab.gradcheck.report import Report
from nnlab.studies.library import check_library


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object instead")


def summary(report: Report) -> dict[str, Any]:
    device, *notes = report.notes
    return {"verdict": report.verdict, "device": device, "notes": notes, "rows": report.records()}


def run(args: argparse.Namespace) -> int:
    report = check_library()
    print(json.dumps(summary(report)) if args.json else report)
    return 0 if report else 1
