import ast
import configparser
import graphlib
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
    "integrations",
    "analysis",
    "monitors",
    "forecasting",
    "diffusion",
    "manifold",
    "curvature",
    "accelerators",
    "optim",
    "per_example",
    "objective",
    "checkpoints",
    "linalg",
    "losses",
    "noise",
    "stored",
    "support",
]


# Their files stand alone, and are imported one by one. Other floors are entered at __init__.py.
TOOLBOXES = {"demo", "integrations", "accelerators", "linalg", "stored", "support"}
TREES = {path: ast.parse(path.read_text("utf-8")) for path in sorted(PACKAGE.rglob("*.py"))}


def module_of(path):
    parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
    return parts[:-1] if parts[-1] == "__init__" else parts


MODULES = {module_of(path): path for path in TREES}
every_floor = pytest.mark.parametrize("layer", LAYERS)


def files_of(layer):
    return [path for path in TREES if module_of(path)[1:2] == (layer,)]


def nodes(paths, kind):
    return [(path, n) for path in paths for n in ast.walk(TREES[path]) if isinstance(n, kind)]


def imports(path):
    """Each import as a tuple of names, those of this package resolved from its root. Those inside
    functions count too, and those for type hints."""
    folder = path.relative_to(PACKAGE.parent).parts[:-1]
    for node in ast.walk(TREES[path]):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = folder[: len(folder) + 1 - node.level] if node.level else ()
            module = tuple(node.module.split(".")) if node.module else ()
            yield from ((*base, *module, alias.name) for alias in node.names)


def own_imports(path):
    """The modules of this package that a file imports, each with the name that it takes."""
    for name in imports(path):
        if name[0] == "labelnoise_torch" and name[1] != "__version__":
            is_module = name in MODULES and (len(name) == 2 or name[1] == module_of(path)[1])
            yield name if is_module else name[:-1], name[-1]


@every_floor
def test_imports_point_down(layer):
    assert files_of(layer)
    for path in files_of(layer):
        for module, name in own_imports(path):
            assert LAYERS.index(module[1]) >= LAYERS.index(layer), (path, module)
            assert not name.startswith("_"), (path, name)
            assert module[1] in (layer, *TOOLBOXES) or len(module) == 2, (path, module)
        for name in imports(path):
            if name[0] in ("lightning", "pytorch_lightning", "transformers", "peft"):
                assert layer in ("integrations", "demo") or path.stem == "hugging_face", path


def test_training_needs_nothing_that_measures():
    floors = {module[1] for path in files_of("optim") for module, _ in own_imports(path)}
    assert floors <= {"optim", "per_example", "noise", "losses", "stored", "support"}


@every_floor
def test_no_files_import_in_a_circle(layer):
    needs = {module_of(p): {module for module, _ in own_imports(p)} for p in files_of(layer)}
    assert list(graphlib.TopologicalSorter(needs).static_order())


def private_members(layer):
    """The names with an underscore that the classes of a floor define."""
    found = set()
    for _, owner in nodes(files_of(layer), ast.ClassDef):
        for line in owner.body:
            targets = getattr(line, "targets", [getattr(line, "target", None)])
            found |= {getattr(line, "name", ""), *(getattr(t, "id", "") for t in targets)}
    for _, node in nodes(files_of(layer), ast.Attribute):
        if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            found.add(node.attr)
    return {name for name in found if re.match("_[^_]", name)}


PRIVATE_MEMBERS = {layer: private_members(layer) for layer in LAYERS}


@every_floor
def test_no_private_member_of_another_floor_is_used(layer):
    others = set().union(*(names for floor, names in PRIVATE_MEMBERS.items() if floor != layer))
    forbidden = others - PRIVATE_MEMBERS[layer] - {"_parameters", "_buffers"}  # a Module has those
    used = [(p.name, n.attr) for p, n in nodes(files_of(layer), ast.Attribute)]
    calls = [(p, n) for p, n in nodes(files_of(layer), ast.Call) if "attr" in ast.unparse(n.func)]
    used += [(p.name, getattr(each, "value", None)) for p, n in calls for each in n.args[1:2]]
    assert not [use for use in used if use[1] in forbidden]


def hands_on(handler):
    """Whether the handler ends in ``raise``, or in a call that shows the error to the user."""
    last = ast.unparse(handler.body[-1])
    return last.startswith("raise") or bool(re.search(rf"report\w*\(.*\b{handler.name}\b", last))


@every_floor
def test_no_error_is_swallowed_whatever_its_kind(layer):
    """``Attempt`` catches what the user's code raises, and lets a bug of ours through."""
    for path, handler in nodes(files_of(layer), ast.ExceptHandler):
        if re.search(r"\b(Base)?Exception\b", ast.unparse(handler.type)):
            assert hands_on(handler), (path, handler.lineno)
    for path in files_of(layer):
        assert not re.search(
            r"(suppress|Attempt)\([^)]*\b(Base)?Exception", path.read_text("utf-8")
        )


@every_floor
def test_the_process_is_intruded_on_in_one_file(layer):
    intrusion = (
        r"os\.environ|currentframe|_getframe|inspect\.stack|\.f_[a-z]+\b|(patch|setattr)\(torch"
    )
    found = [p.name for p in files_of(layer) if re.search(intrusion, p.read_text("utf-8"))]
    assert found in ([], ["intrusions.py"])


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


def test_help_opens_with_a_quick_start_and_every_public_name_has_an_example():
    """pytest runs them, as doctests."""
    assert ">>> " in ln.__doc__[:500]
    for owner in (ln, ln.problems):
        assert not [name for name in owner.__all__ if ">>> " not in getattr(owner, name).__doc__]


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
