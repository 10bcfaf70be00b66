"""Helpers for the notes and error messages about a table."""

from collections.abc import Sequence
from typing import Any

_MAX_PROBLEMS = 12  # in one message


def format_option(name: str, value: Any) -> str:
    """An argument as `name=value` in backquotes, which the command line rewrites as a flag."""
    return f"`{name}={value!r}`"


def format_list(items: Sequence[Any], limit: int = 5) -> str:
    """The first few items, followed by how many more there are."""
    more = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(map(str, items[:limit])) + more


def describe_missing_targets(count: int) -> str:
    return f"{count:,} row(s) without a target were left out"


def raise_problems(path: Any, problems: Sequence[str]) -> None:
    """Raise one ValueError that lists all of a file's problems, if it has any."""
    if len(problems) == 1:
        raise ValueError(f"{path}: {problems[0]}")
    if problems:
        listed = " ".join(f"({i}) {text}." for i, text in enumerate(problems[:_MAX_PROBLEMS], 1))
        unlisted = len(problems) - _MAX_PROBLEMS
        more = f" And {unlisted:,} more." if unlisted > 0 else ""
        raise ValueError(f"{path} has {len(problems):,} problems. {listed}{more}")
