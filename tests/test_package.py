import ast
import dataclasses
import functools
import inspect
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import nnlab

ROOT = Path(__file__).parent.parent
PUBLIC_MODULES = (nnlab, nnlab.curvature, nnlab.datasets, nnlab.testing, nnlab.plot, nnlab.bench)
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    p for p in (ROOT / "README.md", *ROOT.glob("docs/*.md")) if EXAMPLE.search(p.read_text("utf-8"))
]


def test_importing_changes_nothing_and_loads_nothing_heavy():
    script = """
import sys, jax
before = dict(jax.config.values)
import nnlab
assert {name: jax.config.values[name] for name in before} == before
assert not {"pandas", "matplotlib", "torch", "tqdm"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # refused once a backend has started
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.examples
@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_the_examples_in_the_docs_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    with jax.numpy_rank_promotion("allow"):
        for example in EXAMPLE.findall(page.read_text("utf-8")):
            exec(compile(example, page.name, "exec"), namespace)


# A module may import those on its own line and on the lines above.
LEVELS = [
    ["_support"],
    ["compilation"],
    ["gradcheck"],
    ["layers"],
    ["networks"],
    ["studies", "curvature"],
    ["storage"],
    ["training"],
    ["models", "datasets"],
    ["tables", "bench", "plot", "testing"],
    ["cli"],
]


def imported_packages(source):
    """The packages of nnlab that `source` imports, in either form of the statement."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would escape this test"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return {name.split(".")[1] for name in names if name.startswith("nnlab.")}


def test_both_forms_of_import_are_seen():
    source = "import nnlab.cli.train as t, jax\nfrom nnlab import plot\nfrom nnlab.layers import a"
    assert imported_packages(source) == {"cli", "plot", "layers"}


def test_imports_point_one_way():
    level = {name: i for i, names in enumerate(LEVELS) for name in names}
    for path in (ROOT / "nnlab").rglob("*.py"):
        own = path.relative_to(ROOT / "nnlab").parts[0].removesuffix(".py")
        if not own.startswith("__"):
            # Two methods of Objective import what computes them when they are called.
            allowed = {"curvature"} if path.match("networks/objective.py") else set()
            for used in imported_packages(path.read_text("utf-8")) - allowed:
                assert level[used] <= level[own], f"{path.name} imports {used}"


def section(docstring, heading):
    """The indented text under a heading of a Google-style docstring."""
    found = re.search(rf"^{heading}:\n((?: +.*\n|\n)*)", docstring + "\n", re.MULTILINE)
    return found[1].rstrip() if found else ""


def entries(docstring, heading):
    """The names that a section describes, each as "name: text"."""
    return set(re.findall(r"^ {4}\**(\w+):\s+\S", section(docstring, heading), re.MULTILINE))


def faults_of_function(function, docstring):
    signature = inspect.signature(function)
    arguments, described = set(signature.parameters) - {"self", "cls"}, entries(docstring, "Args")
    if function.__name__ == "forward":  # `Layer` describes once what any layer can ask for
        arguments -= set(
            re.findall(r"^ {8}(\w+)  +\S", inspect.getsource(nnlab.Layer), re.MULTILINE)
        )
    faults = [] if docstring else ["no docstring"]
    faults += [f"Args lacks {name}" for name in sorted(arguments - described)]
    faults += [f"Args has {name}, which is no argument" for name in sorted(described - arguments)]
    has_result = signature.return_annotation not in (None, "None")
    if has_result and not section(docstring, "(?:Returns|Yields)"):
        faults.append("no Returns")
    return faults


def public_fields(cls):
    if dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(cls)]
    elif inspect.isfunction(cls.__init__):
        code = ast.walk(ast.parse(inspect.getsource(cls)))
        stored = (n for n in code if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store))
        names = [node.attr for node in stored if ast.unparse(node.value) == "self"]
    else:
        names = getattr(cls, "_fields", ())
    return {name for name in names if not name.startswith("_")}


def faults_of_class(cls):
    """An override may leave the arguments and the result to the docstring of a base class."""
    docstring = inspect.cleandoc(cls.__doc__ or "")
    described = entries(docstring, "Attributes")
    faults = [] if docstring and not docstring.startswith(f"{cls.__name__}(") else ["no docstring"]
    faults += [f"Attributes lacks {name}" for name in sorted(public_fields(cls) - described)]
    for name in (name for name in dir(cls) if not name.startswith("_")):
        member = getattr(cls, name)
        versions = [getattr(base, name) for base in cls.__mro__ if name in vars(base)]
        docstrings = [inspect.cleandoc(version.__doc__ or "") for version in versions]
        if isinstance(member, property | functools.cached_property):
            if name not in described and not any(docstrings):
                faults.append(f"{name}: no docstring")
        elif inspect.isfunction(member) and member.__module__.startswith("jax"):
            continue  # a setting whose value is one of JAX's functions
        elif inspect.isfunction(member) or inspect.ismethod(member):
            fewest = min((faults_of_function(member, each) for each in docstrings), key=len)
            faults += [f"{name}: {fault}" for fault in fewest]
    return faults


def test_incomplete_docstrings_are_noticed():
    @dataclasses.dataclass
    class Base:
        """A base.

        Attributes:
            listed: A field.
        """

        listed: int
        forgotten: int

        def scale(self, x) -> int:
            """Scale a number.

            Args:
                x: The number.

            Returns:
                Its multiple.
            """

    class Derived(Base):
        def scale(self, x) -> int: ...

        def shift(self, x, by) -> int:
            """Shift `x` by `by`.

            Args:
                x: The number.
                amount: An old name.
            """

    assert faults_of_class(Base) == ["Attributes lacks forgotten"]
    assert faults_of_class(Derived) == [
        "no docstring",
        "Attributes lacks forgotten",
        "Attributes lacks listed",
        "shift: Args lacks by",
        "shift: Args has amount, which is no argument",
        "shift: no Returns",
    ]


@pytest.mark.parametrize("module", PUBLIC_MODULES, ids=lambda module: module.__name__)
def test_public_docstrings_describe_every_argument_result_and_field(module):
    faults = []
    for name in module.__all__:
        value = getattr(module, name)
        if not callable(value):
            continue
        if inspect.isclass(value):
            faults += [f"{name}: {fault}" for fault in faults_of_class(value)]
        else:
            found = faults_of_function(value, inspect.getdoc(value) or "")
            faults += [f"{name}: {fault}" for fault in found]
    assert not faults, "\n".join(faults)
