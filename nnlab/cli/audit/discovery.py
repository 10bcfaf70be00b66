"""Import a module by its name or path, and list its public functions."""

import functools
import importlib
import inspect
import pkgutil
import sys
import typing
from pathlib import Path
from types import ModuleType
from typing import Any


def import_target(target: str) -> ModuleType:
    """Import a dotted name or the path of a file or package, looking in the current folder too."""
    sys.path.insert(0, str(Path.cwd()))
    path = Path(target).absolute()
    is_file = path.suffix == ".py" and path.is_file()
    if not is_file and (path.name == target or not path.is_dir()):
        return importlib.import_module(target)
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    sys.path.insert(0, str(root))
    parts = path.relative_to(root).with_suffix("").parts
    module = importlib.import_module(".".join(parts).removesuffix(".__init__"))
    if is_file and not path.samefile(getattr(module, "__file__", None) or root):
        raise ImportError(f"another module is called {module.__name__}; rename the file")
    return module


def version_of(module: ModuleType) -> str | None:
    """Return the `__version__` of the nearest package around `module` that has one."""
    name = module.__name__
    while name:
        if isinstance(version := getattr(sys.modules.get(name), "__version__", None), str):
            return version
        name = name.rpartition(".")[0]
    return None


def definition_of(function: Any) -> tuple[str, int] | None:
    """Return the file and the line of a function's source, looking through its wrappers."""
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return definition_of(function.func)
    code = getattr(function, "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else None


def public_functions(module: ModuleType) -> list[list[str]]:
    """Return the names of each public function: one name, or several if it has aliases.

    The public functions are those in `__all__`. Without it, they are those whose names have no
    leading underscore, except the ones imported from another package.

    Raises:
        ValueError: If there is none.
    """
    names = getattr(module, "__all__", None)
    if names is None:
        members = {name: value for name, value in vars(module).items() if name[:1] != "_"}
        members = _without_imports(members, module.__name__.partition(".")[0])
    else:
        members = {name: getattr(module, name, None) for name in names}
    aliases: dict[int, list[str]] = {}
    for name, value in members.items():
        if _is_function(value):
            aliases.setdefault(id(value), []).append(name)
    if not aliases:
        inner = pkgutil.iter_modules(getattr(module, "__path__", []), f"{module.__name__}.")
        public = [each.name for each in inner if "._" not in each.name]
        hint = f"; try one of its modules: {', '.join(public)}" if public else ""
        raise ValueError(f"{module.__name__} has no public function{hint}")
    return list(aliases.values())


def _is_function(value: Any) -> bool:
    """Whether `value` is callable, and neither a class nor a type annotation."""
    is_type = isinstance(value, type | typing.NewType) or typing.get_origin(value) is not None
    return callable(value) and not is_type


def _without_imports(members: dict[str, Any], package: str) -> dict[str, Any]:
    """Drop the members that a module outside `package` holds too, unless `package` made them.

    `__module__` alone does not tell: `jax.jit(jnp.sin)` and a `partial` name another package,
    though they were made in this one.
    """

    def is_inside(name: Any) -> bool:
        return str(name).partition(".")[0] == package

    outside = {
        id(value)
        for name, module in [*sys.modules.items()]
        if isinstance(module, ModuleType) and not is_inside(name)
        # A lazy module would be loaded by an ordinary attribute access.
        for value in [*object.__getattribute__(module, "__dict__").values()]
    }
    return {
        name: value
        for name, value in members.items()
        if id(value) not in outside or is_inside(getattr(value, "__module__", ""))
    }
