"""Every private part of torch, or of Python, that the package reads.

A release of torch may drop or change any of them. So a read that fails raises ``UnreadableError``,
on which each caller takes a slower route, and what is computed from ``saved`` values is compared
with autograd before it is used.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import __name__ as _CHECKPOINT_MODULE

Node = Any  # the classes of autograd nodes are generated, and have no common interface

# The fused form of weight norm, which has no public name.
fused_weight_norm: Callable[..., Tensor] | None = getattr(torch, "_weight_norm", None)


class UnreadableError(Exception):
    """This release of torch does not keep a field where we look for it."""


def _read(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError as error:
        raise UnreadableError(name) from error


def saved(node: Node, name: str) -> Any:
    """An argument or a result that an operation kept for its backward pass."""
    return _read(node, f"_saved_{name}")


def output_shape(node: Node, output: int = 0) -> tuple[int, ...]:
    """The shape of a result of the operation behind ``node``."""
    return tuple(_read(_read(node, "_input_metadata")[output], "shape"))


def function_of(node: Node) -> type:
    """The ``autograd.Function`` behind a custom node."""
    return _read(node, "_forward_cls")


def unit_gradients(node: Node) -> list[Tensor]:
    """Ones, in the form of each result of the operation behind ``node``."""
    forms = _read(node, "_input_metadata")
    return [torch.ones(each.shape, dtype=each.dtype, device=each.device) for each in forms]


def is_wanted(leaf: Tensor, if_captured: bool) -> bool:
    """Whether the running backward pass fills this ``.grad``. ``if_captured`` is the answer where
    ``autograd.grad`` returns that gradient instead."""
    try:
        return torch._C._will_engine_execute_node(get_gradient_edge(leaf).node)
    except RuntimeError:
        return if_captured


def is_graph_kept() -> bool:
    """Whether the running backward pass has ``retain_graph``."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def after_this_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def postpone_first_reduction(module: Any, until: ExitStack) -> None:
    """DDP with a static graph sums the gradients at the end of the first pass that it notices."""
    name = "_static_graph_delay_allreduce_enqueued"
    if module.static_graph:
        until.callback(setattr, module, name, _read(module, name))
        setattr(module, name, True)


def gathered_stand_ins(module: Any) -> Iterator[tuple[int, Tensor]]:
    """For each shard of an FSDP2 module, its ``id`` and the whole parameter in the graph."""
    state = _read(module, "_get_fsdp_state")()
    groups = getattr(state, "_fsdp_param_groups", None) or [_read(state, "_fsdp_param_group")]
    for group in filter(None, groups):
        for each in _read(group, "fsdp_params"):
            yield id(_read(each, "sharded_param")), _read(each, "_unsharded_param")


def place_of_shard(sharded: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Where this rank's part of a ``DTensor`` starts in the whole, and its shape. torch's own
    checkpoints ask in the same way."""
    (chunk,) = _read(sharded, "__create_chunk_list__")()
    return tuple(chunk.offsets), tuple(chunk.sizes)


def dress_as(stand_in: Tensor, original: Tensor) -> None:
    """Give it the original's attributes, as the scale of a quantised weight, and its look of a
    ``Parameter`` to ``isinstance``."""
    vars(stand_in).update(vars(original))
    if isinstance(original, torch.nn.Parameter):
        stand_in._is_param = True  # type: ignore[attr-defined]


def version(tensor: Tensor) -> object:
    """Differs between two calls if the tensor was written in between, or if that is unknown."""
    return getattr(tensor, "_version", object())


def view_base(tensor: Tensor) -> Tensor:
    """The tensor of which this is a view. Where that is unknown, the tensor itself."""
    base = getattr(tensor, "_base", None)
    return tensor if base is None else base


def is_checkpointed() -> bool:
    """Whether this code will be run again in backward, where no mode is active."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return bool(hooks) and getattr(hooks[0], "__module__", "") == _CHECKPOINT_MODULE


def marks_of_last_seeding() -> list[object]:
    """Objects that each ``torch.manual_seed`` replaces, even with the same seed. They are the
    requests that it leaves for backends that have not started, and no machine starts both."""
    trackers = (getattr(each, "_lazy_seed_tracker", None) for each in (torch.cuda, torch.xpu))
    return [getattr(tracker, "manual_seed_all_cb", None) for tracker in trackers]


class OperationRunner(TorchDispatchMode):
    """Inside, ``run(operation, args, kwargs)`` computes every elementary operation. That is below
    autograd, which records the operation as it was called."""

    supports_higher_order_operators = True

    def __init__(self, run: Callable[[Any, tuple, dict], Any]) -> None:
        super().__init__()
        self._run = run

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled in a measurement, and importing dynamo takes seconds

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        return self._run(func, args, kwargs or {})


def watching_operations(watch: Callable[[Any, tuple, dict, Any], None]) -> OperationRunner:
    """Inside, ``watch(operation, args, kwargs, result)`` follows every elementary operation."""

    def run(operation: Any, args: tuple, kwargs: dict) -> Any:
        watch(operation, args, kwargs, result := operation(*args, **kwargs))
        return result

    return OperationRunner(run)


def can_wrap_tensors() -> bool:
    """Whether this release of torch has what ``without_storage`` and ``written_by`` need."""
    has_schema = hasattr(torch.ops.aten.add_.Tensor, "_schema")
    return has_schema and hasattr(Tensor, "_make_wrapper_subclass")


def without_storage(kind: type, like: Tensor, device: torch.device) -> Any:
    """A tensor of the subclass ``kind``, with the layout and dtype of ``like``, and no values."""
    make, offset = _read(Tensor, "_make_wrapper_subclass"), like.storage_offset()
    return make(kind, like.shape, like.stride(), offset, dtype=like.dtype, device=device)


def written_by(operation: Any, args: tuple, kwargs: dict) -> list[Any]:
    """The arguments that an elementary operation changes in place."""
    return [
        args[place] if place < len(args) else kwargs.get(argument.name)
        for place, argument in enumerate(_read(operation, "_schema").arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
