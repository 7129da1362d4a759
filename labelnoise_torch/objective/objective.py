"""The training loss as a function of the parameters."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ..noise import LabelNoise, Noise, check_noise, on_labels
from ..support.checks import base_named, flag
from ..support.memory import raise_if_out_of_memory
from ..support.randomness import borrowed_global_state, resolve_seed
from .batches import map_tensors
from .findings import Findings
from .hessian import hessian
from .isolation import Reach
from .loaders import as_batches, may_be_one_batch
from .model_state import ModelState, is_held
from .modes import as_trained
from .pieces import within_memory
from .point_loss import PointLoss
from .ranks import Ranks
from .selection import chosen_weights
from .training_step import datamodule_of, training_step_loss
from .weights import find_weights, given_weights


class Objective:
    """The training loss as a function of the trainable parameters.

    Each module is measured in the mode that it is in, except that dropout is off.

    Points ``x`` and directions ``v`` are flat tensors in the order of ``model.parameters()``.

    Args:
        model: Any module. Only ``load`` changes it. For a ``LightningModule`` with neither
            ``criterion`` nor ``loss_fn``, the loss is its ``training_step``.
        data: A ``DataLoader``, a list of batches, or one batch.
        criterion: ``criterion(model(input), target)``, for ``(input, target)`` batches.
        loss_fn: ``loss_fn(model, batch)``, for anything else.
        parameters: The weights to measure: parameters, or patterns of their names such as
            ``"head.*"``. The rest are held fixed. By default, all that the model trains.
        batch_statistics: Whether norm layers that are in train mode use the statistics of each
            batch, as they do in training. With ``False`` they use their running statistics.
        weight_fn: ``weight_fn(batch)`` gives the weight of a batch in the mean over the data. By
            default it is the count that the loss divides by, which is found by a trial.
        distributed: Whether ``data`` is this rank's share of the data. Every rank then has to make
            the same calls, and gets the result for the data of all.

    >>> model = nn.Linear(1, 1, bias=False)
    >>> data = torch.tensor([[1.0], [3.0]]), torch.zeros(2, 1)
    >>> Objective(model, data, criterion=nn.MSELoss()).hvp(torch.ones(1))
    tensor([10.])
    """

    # Members with an underscore are for the rest of the package, and not for its users.
    _ranks: Ranks
    _state: ModelState
    _batches: Iterable[Any]
    _findings_by_noise: dict[LabelNoise | None, Findings]
    # The three above that change with the model's modes. A copy that does not follow them has none.
    _by_modes: dict[Hashable, tuple[ModelState, Iterable[Any], Any]] | None = None

    def __init__(
        self,
        model: nn.Module,
        data: Any,
        *,
        criterion: Callable[[Any, Any], Tensor] | None = None,
        loss_fn: Callable[[Any, Any], Tensor] | None = None,
        parameters: Iterable[Tensor | str] | Tensor | str | None = None,
        batch_statistics: bool = True,
        weight_fn: Callable[[Any], float | Tensor] | None = None,
        distributed: bool = False,
    ) -> None:
        while isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"model must be a torch.nn.Module, got {type(model).__name__}. "
                "For a plain function, use Objective.from_function(f, x)."
            )
        if weight_fn is not None and not callable(weight_fn):
            raise TypeError("weight_fn must be a function of a batch, such as lambda b: len(b[0]).")
        loss_of = loss_of_a_batch(model, criterion, loss_fn)
        criteria = [f for f in (criterion, loss_fn) if isinstance(f, nn.Module)]
        reach = Reach(lambda: [model, criterion, loss_fn, datamodule_of(model)])
        state = ModelState(model, criteria, chosen_weights(model, criteria, parameters), reach)
        ranks = Ranks(state.device if flag("distributed", distributed) else None)
        batched = partial(as_batches, data, criterion is not None, is_share=ranks.size > 1)
        self._assemble(state, batches := batched(), loss_of, ranks, weight_fn)
        if isinstance(data, list) and may_be_one_batch(batches) and self._accepts(data):
            warnings.warn(
                "data is a list of tensors that the loss accepts as one batch, so it is measured "
                "as one. Pass tuple(data) to say so, or DataLoader(data, batch_size=None) if they "
                "are several batches.",
                stacklevel=2,
            )
            self._assemble(state, [data], loss_of, ranks, weight_fn)
        self._uses_statistics = flag("batch_statistics", batch_statistics)
        self._mixed = partial(batched, True) if isinstance(data, DataLoader) else None
        self._by_modes = {None: (state, self._batches, self._findings_by_noise)}

    def _follow_modes(self) -> None:
        """Take up the modes that the model is in now. Each set of them is tried once."""
        if self._by_modes is None or is_held():
            return
        training = self._state.in_train_mode
        # A schedule may raise a rate of dropping from zero.
        rates = (v for m in self._state.modules for v in vars(m).values() if type(v) is float)
        if (key := (training, *rates) if training else None) not in self._by_modes:
            for old in [*self._by_modes][1:-1]:
                del self._by_modes[old]
            plain = self._copy()
            plain._state, plain._batches, _ = self._by_modes[None]
            state = as_trained(plain, training, self._uses_statistics)
            batches = self._mixed() if state.statistics and self._mixed else plain._batches
            self._by_modes[key] = state, batches, defaultdict(Findings)
        self._state, self._batches, self._findings_by_noise = self._by_modes[key]

    def _copy(self) -> "Objective":
        """A copy that stays in the present modes."""
        other = copy.copy(self)
        other._by_modes = None
        return other

    def _accepts(self, batch: Any) -> bool:
        try:
            with self._on([batch])._alone_at(self._state.point()) as loss:
                loss.evaluate(batch, 0)
        except Exception as error:
            raise_if_out_of_memory(error)
            return False
        return True

    def _assemble(
        self,
        state: ModelState,
        batches: Iterable[Any],
        loss_of: Callable[[Any], Tensor],
        ranks: Ranks,
        weight_fn: Callable[[Any], Any] | None = None,
    ) -> "Objective":
        self._state, self._batches, self._loss_of, self._ranks = state, batches, loss_of, ranks
        self._weight_fn = weight_fn
        self._is_opaque = False  # whether known losses inside it are not looked at
        self._noise: LabelNoise | None = None
        self._group: int | None = None
        self._findings_by_noise = defaultdict(Findings)
        return self

    @classmethod
    def from_function(cls, f: Callable[[Tensor], Tensor], x: Tensor) -> "Objective":
        """The objective of a plain function. The form of its loss counts as unknown.

        Args:
            f: A scalar function of one tensor.
            x: The starting point, of the shape that ``f`` takes.
        """
        if not isinstance(x, Tensor) or not x.is_floating_point() or not x.numel():
            raise TypeError("x must be a floating-point tensor, such as torch.tensor([1.0, 0.0]).")
        holder = nn.ParameterDict({"x": nn.Parameter(x.detach().clone())}).eval()
        objective = cls(holder, [()], loss_fn=lambda model, _: f(model["x"]))
        objective._is_opaque = True
        return objective

    def point(self) -> Tensor:
        """A copy of the model's trainable parameters, as one flat tensor."""
        return self._state.point()

    def load(self, x: Tensor) -> None:
        """Write a point into the model.

        Args:
            x: The new trainable parameters, flat.
        """
        pieces = self._state.split(self._state.point() if x is None else self._state.flat("x", x))
        with torch.no_grad():
            for parameter, piece in zip(self._state.parameters, pieces, strict=True):
                parameter.copy_(piece)

    def loss(self, x: Tensor | None = None) -> Tensor:
        """The loss ``L(x)``, as a scalar tensor.

        Args:
            x: The point; by default the model's parameters.
        """
        return self._measured(x, 0, PointLoss.value)

    def gradient(self, x: Tensor | None = None) -> Tensor:
        """The gradient ``∇L(x)``, flat.

        Args:
            x: The point; by default the model's parameters.
        """
        return self._measured(x, 1, PointLoss.gradient)

    def hvp(self, v: Tensor, x: Tensor | None = None) -> Tensor:
        """The Hessian-vector product ``∇²L(x) v``.

        Args:
            v: The flat vector to multiply.
            x: The point; by default the model's parameters.
        """
        v = self._vector("v", v)
        return self._measured(x, 2, lambda loss: hessian(loss)(v.to(loss.x.dtype)))

    def under(self, noise: Noise | None) -> "Objective":
        """The same objective with its loss averaged over a noise. Only label noise changes it.

        Args:
            noise: The noise of the run, or ``None``. It replaces any earlier one.
        """
        other = copy.copy(self)
        other._noise = on_labels(check_noise(noise))
        if other._noise is not None and self._is_opaque:
            raise ValueError(
                "Label noise needs labels, and a plain function has none. Build the Objective "
                "from a model and data, or describe the noise with CovarianceNoise."
            )
        return other

    def __repr__(self) -> str:
        return f"Objective({sum(self._state.sizes):,} parameters, noise={self._noise})"

    @property
    def _findings(self) -> Findings:
        return self._findings_by_noise[self._noise]

    def _measured(self, x: Tensor | None, order: int, of: Callable[[PointLoss], Tensor]) -> Tensor:
        point = self._point(x)

        def work(objective: Objective) -> Tensor:
            with objective._at(point) as loss:
                return of(loss)

        return within_memory(self, work, point, order)

    def _vector(self, name: str, value: Tensor) -> Tensor:
        """A user's flat tensor, checked and copied."""
        with self._ranks.together():
            vector = self._state.flat(name, value)
            self._ranks.require_same(name, vector)
        return vector

    def _point(self, x: Tensor | None) -> Tensor:
        """Every measurement starts here."""
        with self._ranks.together():
            self._follow_modes()
        if x is not None:
            return self._vector("x", x)
        self._ranks.require_same("The model", point := self._state.point())
        return point

    def _seed(self, seed: int | None) -> int:
        return self._ranks.first(resolve_seed(seed))

    def _on(self, batches: Iterable[Any], ranks: Ranks | None = None) -> "Objective":
        """The same loss on other data, about which nothing has been found yet."""
        other = self._copy()
        other._batches, other._ranks = batches, ranks or self._ranks
        other._findings_by_noise = defaultdict(Findings)
        return other

    def _on_draws(self, group: int) -> "Objective":
        """Where labels are sampled, on one group of their draws."""
        other = self._copy()
        other._group = group
        return other

    def _in_memory(self, loss: PointLoss) -> "Objective":
        """With its batches in a list. They are the same, so what was found still holds."""
        other = self._copy()
        other._batches = [batch for _, batch in loss.batches()]
        return other

    def _gathered(self) -> "Objective":
        """With the data of all ranks on each, for work that holds its data in memory anyway."""
        if self._ranks.size == 1:
            return self
        with self._ranks.together():
            with self._alone_at(self._state.point()) as loss:
                own = [map_tensors(batch, Tensor.cpu) for _, batch in loss.batches()]
            whole = self._on([b for share in self._ranks.gather(own) for b in share], Ranks())
            whole._state = self._state.as_on_first_rank(self._ranks)
        return whole

    def _widest(self, x: Tensor) -> Tensor:
        """``x`` in float64, if the model and its device allow it."""
        if x.dtype == torch.float64:
            return x
        try:
            with self._alone_at(x.double()) as loss:
                loss.first()
            failed = False
        except (RuntimeError, TypeError) as error:
            raise_if_out_of_memory(error)
            failed = True
        return x if self._ranks.total(failed) else x.double()

    @contextmanager
    def _at(self, x: Tensor, higher_order: bool = False) -> Iterator[PointLoss]:
        """Hold the model at ``x``, on all ranks together. Backward passes belong inside too."""
        with self._ranks.together():
            agreed, findings = self._copy(), self._findings
            agreed._state = self._state.as_on_first_rank(self._ranks)
            with agreed._alone_at(x, higher_order) as loss:
                if findings.weigh is None:
                    given = self._weight_fn
                    findings.weigh = find_weights(loss) if given is None else given_weights(given)
                    loss.release_unaveraged()
                yield loss

    @contextmanager
    def _alone_at(self, x: Tensor, higher_order: bool = False) -> Iterator[PointLoss]:
        with torch.inference_mode(False), torch.enable_grad():
            x = x.detach().clone() if x.is_inference() else x.detach()
            leaves = [piece.data.requires_grad_() for piece in self._state.split(x)]
            with self._holding(x, leaves, higher_order) as loss:
                yield loss

    @contextmanager
    def _holding(self, x: Tensor, leaves: list[Tensor], higher_order: bool) -> Iterator[PointLoss]:
        """As ``_alone_at``, with pieces of ``x`` that may belong to a ``torch.func`` transform."""
        holding = self._state.holding(leaves, is_functional=higher_order)
        with holding as isolation, borrowed_global_state(x.device) as seed:
            yield PointLoss(self, x, leaves, isolation, seed, higher_order)


def assembled(
    state: ModelState, batches: Iterable[Any], loss_of: Callable[[Any], Tensor]
) -> Objective:
    """An objective from parts that are ready, as a monitor has them."""
    return Objective.__new__(Objective)._assemble(state, batches, loss_of, Ranks())


def require_objective(objective: Objective) -> Objective:
    if not isinstance(objective, Objective):
        raise TypeError(
            f"objective must be an Objective, got {type(objective).__name__}. "
            "Make one with Objective(model, data, criterion=...)."
        )
    return objective


def loss_of_a_batch(
    model: Any, criterion: Callable[..., Tensor] | None, loss_fn: Callable[..., Tensor] | None
) -> Callable[[Any], Tensor]:
    if criterion is None and loss_fn is not None:
        return lambda batch: loss_fn(model, batch)
    uncompiled = getattr(model, "_orig_mod", model)
    if criterion is None and base_named(uncompiled, "LightningModule"):
        return training_step_loss(uncompiled)
    if criterion is None or loss_fn is not None:
        raise ValueError("Give exactly one of criterion(output, target) and loss_fn(model, batch).")

    def loss_of(batch: Any) -> Tensor:
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise ValueError(
                "criterion needs batches of the form (input, target). "
                "For other batches, pass loss_fn(model, batch)."
            )
        return criterion(model(batch[0]), batch[1])

    return loss_of
