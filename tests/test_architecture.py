import ast
import subprocess
import sys
from pathlib import Path

import pytest

import labelnoise_torch as ln

PACKAGE = Path(ln.__file__).parent
LAYERS = [
    "__main__",
    "demo",
    "problems",
    "callbacks",
    "diffusion",
    "curvature",
    "optim",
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
            if name[0] in ("lightning", "pytorch_lightning"):
                assert layer in ("callbacks", "demo"), (path, name)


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


def test_the_command_starts_without_torch():
    code = "import sys, labelnoise_torch.__main__; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
