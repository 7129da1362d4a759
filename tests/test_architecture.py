import ast
import configparser
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import labelnoise_torch as ln

from .released import own_members

PACKAGE = Path(ln.__file__).parent
LAYERS = [
    "__main__",
    "demo",
    "problems",
    "callbacks",
    "integrations",
    "monitors",
    "diffusion",
    "manifold",
    "curvature",
    "optim",
    "per_example",
    "objective",
    "linalg",
    "noise",
    "losses",
    "support",
]


def imports(path):
    """Each import as a tuple of names, those of this package resolved from its root."""
    folder = path.relative_to(PACKAGE.parent).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = folder[: len(folder) + 1 - node.level] if node.level else ()
            module = tuple(node.module.split(".")) if node.module else ()
            yield from ((*base, *module, alias.name) for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    paths = [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]
    assert paths
    for path in paths:
        for name in imports(path):
            if name[0] == "labelnoise_torch" and name[1] != "__version__":
                assert LAYERS.index(name[1]) >= LAYERS.index(layer), (path, name)
            if name[0] in ("lightning", "pytorch_lightning", "transformers"):
                assert layer in ("integrations", "demo"), (path, name)


def test_every_part_is_a_layer():
    parts = {
        path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")
    }
    assert parts == {*LAYERS, "__init__"}


def test_every_public_name_exists_and_is_in_the_reference():
    reference = (Path(__file__).parents[1] / "docs" / "reference.md").read_text("utf-8")
    for owner in (ln, ln.problems):
        for name in owner.__all__:
            assert getattr(owner, name).__doc__ and name in reference


def public_callables():
    for owner in (ln, ln.problems):
        for name in set(owner.__all__) - {"problems"}:
            value = getattr(owner, name)
            if not (inspect.isclass(value) and issubclass(value, Exception)):
                yield name, value
            if inspect.isclass(value) and not name.endswith("Monitor"):
                members = (getattr(value, member) for member in own_members(value))
                yield from ((f"{name}.{m.__name__}", m) for m in members if inspect.isroutine(m))


def test_help_explains_every_argument():
    for name, value in public_callables():
        assert value.__doc__, name
        for argument in inspect.signature(value).parameters.values():
            assert argument.name == "self" or f"    {argument.name}: " in value.__doc__, name
            assert argument.kind is not argument.VAR_KEYWORD or not inspect.isclass(value), name


def test_every_import_is_declared():
    config = configparser.ConfigParser()
    config.read(Path(__file__).parents[1] / "setup.cfg", "utf-8")
    required = config["options"]["install_requires"].split()
    assert not any("<" in line for line in required)
    extras = config["options.extras_require"]
    lines = required + extras["demo"].split() + extras["transformers"].split()
    declared = {line.partition(">")[0].replace("-", "_") for line in lines}
    used = {name[0] for path in PACKAGE.rglob("*.py") for name in imports(path)}
    used -= {*sys.stdlib_module_names, "labelnoise_torch"}
    assert {"scikit_learn" if name == "sklearn" else name for name in used} <= declared


def test_private_fields_of_autograd_are_read_in_one_file():
    private = re.compile(r"_saved_(?!tensors_hooks)|_input_metadata|\._version|\._base\b|torch\._C")
    readers = [p.name for p in PACKAGE.rglob("*.py") if private.search(p.read_text("utf-8"))]
    assert readers == ["internals.py"]


def test_the_command_starts_without_torch():
    command = [sys.executable, "-X", "importtime", "-m", "labelnoise_torch", "--help"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "argparse" in imported and "torch" not in imported


def test_every_tensor_that_is_made_names_its_device():
    """Or it would follow torch.set_default_device. The demo and its problems are meant to."""
    factories = "tensor as_tensor zeros ones empty full arange eye linspace rand randn randperm"
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            name = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
            if name.removeprefix("torch.") in factories.split() and name.startswith("torch."):
                is_named = any(keyword.arg == "device" for keyword in node.keywords)
                assert is_named or path.parent.name in ("demo", "problems"), (path, node.lineno)
