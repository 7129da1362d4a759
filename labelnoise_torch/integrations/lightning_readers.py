"""Serve what acts on our keys in Lightning: early stopping, checkpoints and plateau schedulers."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from ..monitors import Watch
from ..support.patching import patch, surround

# With these settings a reader passes over a missing key, which would otherwise end the run.
_PASSING = {"strict": False, "save_top_k": 0}


class Readers:
    """A reader is a callback or a scheduler's configuration, with the key in its ``monitor``."""

    def __init__(self, trainer: Any, watch: Watch) -> None:
        self._trainer, self._watch = trainer, watch
        self._published: list[dict[str, float]] = []
        self._excuses = ExitStack()

    def install(self, undo: ExitStack) -> None:
        # A checkpoint may be due by the clock, so only its own look at the metrics tells when.
        for saver in self._trainer.checkpoint_callbacks:
            if hasattr(saver, "_monitor_candidates"):
                surround(saver, "_monitor_candidates", partial(self._look, saver), undo)
        undo.push(self._excuses)
        self.publish()

    def _look(self, saver: Any, look: Callable[..., Any], *args: Any) -> Any:
        self._refresh([saver])
        return look(*args)

    def _all(self) -> list[Any]:
        return [*self._trainer.callbacks, *self._trainer.lr_scheduler_configs]

    def _refresh(self, readers: Iterable[Any]) -> None:
        keys = [key for reader in readers if isinstance(key := getattr(reader, "monitor", 0), str)]
        if monitors := [m for m in self._watch.monitors if any(map(m._logs, keys))]:
            self._watch.measure(monitors)
        self.publish()

    def refresh_all(self) -> None:
        """At the end of an epoch, where most readers decide."""
        self._refresh(each for each in self._all() if not hasattr(each, "_monitor_candidates"))

    def before_validation(self) -> None:
        """A checkpoint that is due after it would find the weights as validation has them."""
        savers, epoch = self._trainer.checkpoint_callbacks, self._trainer.current_epoch + 1
        self._refresh(s for s in savers if (n := getattr(s, "every_n_epochs", 0)) and not epoch % n)
        self.refresh_all()

    def after_batch(self, index: int) -> None:
        self._refresh(
            config
            for config in self._trainer.lr_scheduler_configs
            if config.interval == "step" and (index + 1) % config.frequency == 0
        )

    def publish(self) -> None:
        """Bring ``callback_metrics`` up to date. An undefined value is absent, and excused."""
        latest = [monitor._latest for monitor in self._watch.monitors]
        if self._published and latest == self._published:
            return
        shared, self._published = self._trainer.callback_metrics, latest
        for key in [key for key in shared if self._is_ours(key)]:
            del shared[key]
        shared.update(
            {
                key: torch.tensor(value, device="cpu")
                for each in latest
                for key, value in each.items()
            }
        )
        self._excuses.close()
        for reader in self._all():
            key = getattr(reader, "monitor", None)
            if isinstance(key, str) and key not in shared and self._is_ours(key):
                for name in _PASSING.keys() & vars(reader).keys():
                    patch(reader, name, _PASSING[name], self._excuses)

    def _is_ours(self, key: str) -> bool:
        return any(monitor._logs(key) for monitor in self._watch.monitors)
