"""A penalised step sets switches that hold for the whole process, and always puts them back."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from ...reference import mlp
from ...training import FLIP, blobs
from .oracle import resting

X, Y = blobs()


@torch.compile(backend="eager")
def is_compiled(x):
    return x + torch.compiler.is_compiling()


def switches():
    return {
        "flash": torch.backends.cuda.flash_sdp_enabled(),
        "cudnn": torch.backends.cudnn.enabled,
        "compiles": bool(is_compiled(torch.zeros(()))),
        "hooks": len(nn.modules.module._global_forward_pre_hooks),
        "has_mode": torch.overrides.has_torch_function((X,)),
    }


@pytest.fixture(autouse=True)
def as_they_were():
    """In a process group, where there is a hook too. The garbage collector must not be needed."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    before = switches()
    gc.disable()
    yield before
    gc.enable()
    dist.destroy_process_group()
    assert switches() == before


def test_a_forward_pass_that_fails(as_they_were):
    model = nn.GRU(4, 3)
    with pytest.raises(RuntimeError), resting(model, FLIP).noisy():
        assert not switches()["compiles"] and switches()["hooks"] == as_they_were["hooks"] + 1
        model(X, torch.zeros(1, 3, dtype=torch.float16))


def test_a_backward_pass_that_fails(as_they_were):
    """Checkpointing makes the penalty hold its settings through the user's backward pass."""
    model = mlp(4, 5, 3)
    with resting(model).noisy():
        loss = F.cross_entropy(checkpoint(model, X, use_reentrant=False), Y)
    model[0].weight.register_hook(lambda _: 1 / torch.backends.cuda.flash_sdp_enabled())
    with pytest.raises(ZeroDivisionError) as kept:
        loss.backward()
    assert kept.traceback and switches() == as_they_were


def test_a_context_that_is_interrupted_as_it_opens(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    context = resting(mlp(4, 3), FLIP).noisy()
    monkeypatch.setattr(torch.compiler, "set_stance", interrupt)
    with pytest.raises(KeyboardInterrupt), context:
        pass


def test_two_threads_that_leave_in_the_order_that_they_came():
    first, second = ExitStack(), ExitStack()
    with ThreadPoolExecutor(1) as pool:
        first.enter_context(resting(mlp(4, 3)).noisy())
        pool.submit(second.enter_context, resting(mlp(4, 3)).noisy()).result()
        first.close()
        held = switches()
        pool.submit(second.close).result()
    assert not held["flash"] and not held["compiles"]


def test_two_threads_whose_recurrent_layers_overlap():
    has_come, may_leave = threading.Event(), threading.Event()

    class Within(TorchFunctionMode):
        def __init__(self, action):
            self.action = action

        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.gru:
                self.action()
            return func(*args, **(kwargs or {}))

    def forward(action):
        model = nn.GRU(4, 3)
        with Within(action), resting(model).noisy():
            model(X)

    def start_second():
        second.append(pool.submit(forward, lambda: (has_come.set(), may_leave.wait(10))))
        assert has_come.wait(10)

    second = []
    with ThreadPoolExecutor(1) as pool:
        forward(start_second)
        was_enabled = torch.backends.cudnn.enabled
        may_leave.set()
        second[0].result()
    assert not was_enabled
