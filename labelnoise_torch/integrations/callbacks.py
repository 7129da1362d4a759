"""The monitors that users hold. Each is a Lightning callback too."""

from typing import Any

from ..monitors import Monitor, distance, limit, spectrum, trace
from ..objective import refuse_unsafe_replay
from ..support.validation import base_named
from .lightning_run import Callback, Driver

_UNGATHERED_STRATEGIES = ("FSDPStrategy", "DeepSpeedStrategy", "XLAFSDPStrategy")


class _Callback(Monitor, Callback):
    """Checks the set-up. The work of all monitors is then done by one ``Driver``."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        if strategy := base_named(trainer.strategy, *_UNGATHERED_STRATEGIES):
            raise ValueError(
                f"{type(self).__name__} cannot gather the parameters that {strategy.__name__} has "
                "sharded. Train with DDP, or with FSDP2 through ModelParallelStrategy."
            )
        if self._loss_fn is None:
            refuse_unsafe_replay(pl_module)
        if trainer.global_step == 0:
            self._reset()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        monitors = [callback for callback in trainer.callbacks if isinstance(callback, Monitor)]
        if self is monitors[0]:
            Driver(trainer, monitors).install()


class HessianTraceMonitor(trace.HessianTraceMonitor, _Callback):
    __doc__ = trace.HessianTraceMonitor.__doc__


class ManifoldDistanceMonitor(distance.ManifoldDistanceMonitor, _Callback):
    __doc__ = distance.ManifoldDistanceMonitor.__doc__


class SpectrumMonitor(spectrum.SpectrumMonitor, _Callback):
    __doc__ = spectrum.SpectrumMonitor.__doc__


class LimitMonitor(limit.LimitMonitor, _Callback):
    __doc__ = limit.LimitMonitor.__doc__
