"""The monitor of the trace of the training set.

A point takes one of two routes. Data that is small, or that the user has fixed, is measured whole,
with as many probes as are affordable. Anything else is surveyed (``curvature/survey.py``) until the
error is small enough for the time that it has taken.
"""

import math
from dataclasses import dataclass

from ..curvature import (
    NORMS,
    PARTS,
    TRUSTED_COUNT,
    Estimate,
    Request,
    Surveyed,
    TraceSurvey,
    UnavailableError,
    by_layer,
    root_diagonal,
    traces_within,
)
from ..objective import (
    DETACHED,
    SURROGATE,
    NotFiniteDerivativeError,
    PeerFailedError,
    caveats,
    estimating_memory,
)
from ..support.memory import is_out_of_memory
from ..support.progress import progress
from ..support.validation import flag, tolerance, work_limit
from .budget import ROOT_DIAGONAL_PROBES, TRACE_PROBES
from .monitor import MeasureContext, Monitor
from .pool import Subset
from .run import Run
from .schedule import Grant

_KEY, _SAMPLE_KEY = "curvature/trace", "curvature/trace_sample_stderr"
_RELATIVE_KEYS = ("curvature/relative_trace", "curvature/relative_trace_stderr")
_ROOT_KEYS = ("curvature/root_diagonal", "curvature/root_diagonal_stderr")
# The root diagonal has no tolerance at which to stop, so even a large budget buys only so many.
_MOST_ROOT_PROBES = 16
_MOST_RETRIED = 1024  # probes
# Relative errors. With the first, a brief point will do, and with the second a usual one. A point
# is stretched until it has the third. Beyond the last, its band would reach nearly to zero.
_GOOD, _FAIR, _USABLE, _WORST = 0.025, 0.10, 0.3, 1 / 3
# An error is trusted to end a survey early once so many draws stand behind it, and at all once so
# many columns do. A survey is given up if it would need this many times the utmost time.
_DRAWS_TO_STOP, _COLUMNS_TO_JUDGE, _HOPELESS = 16, 6, 4
# With so many, a large error is due to the model and not to a short run. It gets no more time.
_MANY_DRAWS = 256
_MOMENT = 0.25  # seconds, which are not worth saving at the price of twice the error


@dataclass(frozen=True)
class _Trace:
    value: float
    stderr: float  # from the probes and the examples
    sample_stderr: float
    examples: int
    by_parameter: dict[str, float]
    caveats: str
    relative: list[tuple[float, float]]  # the relative trace with its error, if that is asked for


@dataclass(eq=False, repr=False, kw_only=True)
class HessianTraceMonitor(Monitor):
    """Logs ``curvature/trace`` of the training set, with its error and each layer's share.

    The error covers the probes and the choice of examples. A point whose error would exceed a third
    of its value is left out, unless you have set ``probes``.

    Pass it to Lightning as a callback, to ``attach``, or to a ``Tracker``:

    >>> import torch, labelnoise_torch as ln
    >>> model, data = torch.nn.Linear(1, 1), (torch.tensor([[1.0], [3.0]]), torch.ones(2, 1))
    >>> monitor = ln.HessianTraceMonitor(every_n_steps=100)
    >>> tracker = ln.Tracker(model, [monitor], data=data, criterion=torch.nn.MSELoss())
    >>> round(tracker.measure()["curvature/trace"], 3)
    12.0

    Args:
        rtol: Stop once the standard error is this share of the trace.
        probes: The most probes for an example. By default 64, of which a large set gets one or two.
            Together with ``data``, all of that is measured, however long it takes.
        root_diagonal: Whether to log ``curvature/root_diagonal`` too: ``Σ √Gᵢᵢ`` over the diagonal
            of the Gauss-Newton matrix, which is the sharpness that Adam descends.
        relative_trace: Whether to log ``curvature/relative_trace`` too: ``Σ wᵢ² Hᵢᵢ``, which
            rescaling a ReLU unit or a LoRA pair leaves as it is.
    """

    rtol: float = 0.01
    probes: int | None = None
    root_diagonal: bool = True
    relative_trace: bool = True

    keys = (
        _KEY,
        "curvature/trace_converged",
        "curvature/trace_stderr",
        "curvature/trace_lower",
        "curvature/trace_upper",
        "curvature/examples",
        _SAMPLE_KEY,
        *_RELATIVE_KEYS,
        *_ROOT_KEYS,
        "curvature_by_layer/",
    )
    time_share, fewest_points, least_steps = 0.056, 5, 10
    keeps_its_examples = needs_whole_model = False
    costlier = "examples= and probes="

    def __post_init__(self) -> None:
        super().__post_init__()
        self.rtol = tolerance("rtol", self.rtol, allows_zero=True)
        if self.probes is not None:
            self.probes = work_limit("probes", self.probes)
        self.root_diagonal = flag("root_diagonal", self.root_diagonal)
        self.relative_trace = flag("relative_trace", self.relative_trace)

    @property
    def _scales(self) -> tuple[str | None, ...]:
        return (None, "weights") if self.relative_trace else (None,)

    @property
    def _keys_turned_off(self) -> set[str]:
        switches = {_ROOT_KEYS: self.root_diagonal, _RELATIVE_KEYS: self.relative_trace}
        return {key for keys, is_on in switches.items() if not is_on for key in keys}

    def logs_key(self, key: str) -> bool:
        return key.removeprefix(self.prefix) not in self._keys_turned_off and super().logs_key(key)

    def charted_keys(self, run: Run) -> set[str]:
        return super().charted_keys(run) - self._keys_turned_off

    def measure(self, context: MeasureContext) -> dict[str, float]:
        pool, subset = context.pool, None
        is_fixed = pool.is_given and (self.probes or self.examples)
        if is_fixed or (pool.is_small and not self.examples):
            subset = pool.whole()
        elif self.examples:
            subset = pool.subset(self.examples, is_kept=False)
        timer = context.grant()
        if subset is None and (trace := self._surveyed(context)) is None:
            subset = pool.subset(pool.affordable_examples, is_kept=False)
        if subset is not None:
            trace = self._on(subset, context.step, timer)
            self.account.needed = timer.spent()
        assert trace is not None
        for caveat in (DETACHED, SURROGATE):
            if caveat in trace.caveats:
                context.run.notify(f"The monitored trace is that {caveat}.")
        if (error := _error_share(trace.stderr, trace.value)) > _WORST and not self.probes:
            reason = f"its error would be {error:.0%} of its value" if error < math.inf else None
            seconds = timer.spent() * ((error / _USABLE) ** 2 if reason else _COLUMNS_TO_JUDGE)
            self.leave_out(context.run, context.step, _KEY, seconds, reason)
            return {}
        metrics = {
            _KEY: trace.value,
            "curvature/trace_converged": float(error <= self.rtol),
            "curvature/trace_stderr": trace.stderr,
            "curvature/trace_lower": trace.value - 2 * trace.stderr,
            "curvature/trace_upper": trace.value + 2 * trace.stderr,
            "curvature/examples": float(trace.examples),
        }
        for layer, share in by_layer(trace.by_parameter).items():
            metrics[f"curvature_by_layer/{layer}"] = share
        for value, stderr in trace.relative:
            if _error_share(stderr, value) <= _WORST or self.probes:
                metrics |= dict(zip(_RELATIVE_KEYS, (value, stderr), strict=True))
            elif self.is_first_warning("relative trace"):
                context.run.notify(
                    f"{_RELATIVE_KEYS[0]} is left out at step {context.step}, and wherever its "
                    "error exceeds a third of its value. Pass probes= to log it all the same."
                )
        if math.isfinite(trace.sample_stderr):
            metrics[_SAMPLE_KEY] = trace.sample_stderr
        return metrics | (self._root_diagonal(context, subset) if self.root_diagonal else {})

    def _on(self, subset: Subset, step: int, grant: Grant) -> _Trace:
        """With a count of probes, whatever the clock says. If that would lose the point, it is
        measured again with as many as there is time for."""
        objective = subset.objective
        x, probes = objective.checked_point(None), self.probes
        probes = probes or subset.budget.affordable(TRACE_PROBES)

        def within(probes: int, method: str = "auto") -> list[Estimate]:
            # Under batch statistics, fewer probes of the norms give only a worst-case error bar.
            norm_probes = self.probes or max(probes, TRUSTED_COUNT)
            budgets = dict.fromkeys(PARTS, probes) | dict.fromkeys(NORMS, norm_probes)
            request = Request("hessian", self.rtol, budgets, step, self._scales)
            return [each.estimate for each in traces_within(objective, x, method, request)]

        found, *others = within(probes)
        if not self.probes and _error_share(found.stderr, found.value) > _USABLE:
            more = min(int(probes * (grant.utmost / grant.spent() - 1)), _MOST_RETRIED)
            size = objective.state.count
            if more >= min(2 * probes, size):
                found, *others = within(more, "exact" if more >= size else "auto")
        return _Trace(
            found.value,
            _stderr_on(subset, found),
            found.sample_stderr,
            subset.examples,
            found.by_parameter,
            found.route,
            [(each.value, _stderr_on(subset, each)) for each in others],
        )

    def _surveyed(self, context: MeasureContext) -> _Trace | None:
        """``None`` where a survey cannot be made, and a fixed subset has to do."""
        ranks = context.pool.ranks
        try:
            with ranks.together(anew=True):
                return self._survey(context)
        except (RuntimeError, MemoryError, NotFiniteDerivativeError) as error:
            # A subset is cut into pieces, or taken by finite differences, where it has to be.
            is_curable = isinstance(error, NotFiniteDerivativeError | PeerFailedError)
            if not (is_curable or is_out_of_memory(error)):
                raise
        ranks.total(0)  # which raises if another rank has met an error that has no cure
        return None

    def _survey(self, context: MeasureContext) -> _Trace | None:
        objective, population = context.pool.population()
        x, ranks = objective.checked_point(None), objective.ranks
        guard = estimating_memory(2 if x.device.type == "cpu" else None)
        with guard, objective.at(x) as loss, progress("Hessian trace", unit=" batches") as bar:
            if loss.checks.weighs_by_index or ranks.total(population.size) < 2:
                return None
            if self.account.needed is None:
                loss.first()  # the checks of the label noise then run on a small batch
            loss.release()
            grant, probes = context.grant(), self.probes or TRACE_PROBES.most
            survey = TraceSurvey(loss, population, self._scales, grant.usual, probes, context.step)
            rule = _StoppingRule(grant, self.rtol)
            while (found := survey.advance()).can_improve and not rule.is_met(found):
                bar.update()
            if not found.examples:
                return None
            # A shorter survey would have done for a point that is only just usable. One hard point
            # must not cost the run its others, so the lowest such time counts.
            error = _error_share(found.stderr, found.value)
            usable = min(rule.spent * min(error / _USABLE, 1) ** 2, self.account.needed or math.inf)
            self.account.needed = max(usable, 2 * rule.last)
            words = ", ".join(caveats(loss))
            shares = survey.shares(found.value)
            others = map(survey.result, range(1, len(self._scales)))
            relative = [(each.value, each.stderr) for each in others]
        errors = found.stderr, found.sample_stderr
        return _Trace(found.value, *errors, found.examples, shares, words, relative)

    def _root_diagonal(self, context: MeasureContext, subset: Subset | None) -> dict[str, float]:
        """On the trace's own ``subset``, or on a fixed one: a root is no mean over examples."""
        if context.pool.loss.state.sketch:
            context.run.notify(
                f"{_ROOT_KEYS[0]} is left out, as it needs the whole model on each rank. Add a "
                "ManifoldDistanceMonitor to gather it, or pass root_diagonal=False."
            )
            return {}
        if subset is None:
            subset = context.pool.subset(context.pool.affordable_examples)
            if not (subset.budget.has_room_for_extras or self.every_n_steps or self.probes):
                context.run.notify(
                    f"{_ROOT_KEYS[0]} is left out, as the run is short for its model. Pass "
                    "every_n_steps= to measure it all the same."
                )
                return {}
        probes = self.probes or subset.budget.affordable(ROOT_DIAGONAL_PROBES)
        objective, probes = subset.objective, min(probes, _MOST_ROOT_PROBES)
        try:
            found = root_diagonal(objective, objective.point(), probes, context.step)
        except UnavailableError as error:
            if self.is_first_warning("root diagonal"):  # the words may differ from point to point
                context.run.notify(
                    f"{_ROOT_KEYS[0]} is left out at step {context.step}, and wherever this "
                    f"recurs. {error} Pass root_diagonal=False to stop trying."
                )
            return {}
        if found.leaves_out:
            context.run.notify(f"{_ROOT_KEYS[0]} leaves out the terms outside the known losses.")
        return dict(zip(_ROOT_KEYS, (found.value, found.stderr), strict=True))


class _StoppingRule:
    """Ends a survey at the first of the ``grant``'s amounts at which its error will do.

    A large error is looked at only once for each amount. To stop as soon as it dips would favour
    the values that are high by chance.
    """

    def __init__(self, grant: Grant, rtol: float) -> None:
        self._grant, self._rtol = grant, rtol
        self._looks = [(grant.usual, _FAIR), (grant.stretched, _USABLE)]
        if grant.usual < (moment := min(_MOMENT, grant.stretched)):
            self._looks[:1] = [(grant.usual, _FAIR / 2), (moment, _FAIR)]
        self.spent = self.last = 0.0  # in all, and on the last batch

    def is_met(self, found: Surveyed) -> bool:
        """After each batch. All ranks call this together."""
        grant, error = self._grant, _error_share(found.stderr, found.value)
        self.last, self.spent = (now := grant.spent()) - self.spent, now
        is_good = error <= self._rtol or (error <= _GOOD and now >= grant.brief)
        is_lost = 1 < error < math.inf and now * (error / _WORST) ** 2 > _HOPELESS * grant.utmost
        if (is_good and found.draws >= _DRAWS_TO_STOP) or now + self.last > grant.utmost:
            return True
        if found.columns < _COLUMNS_TO_JUDGE or math.isinf(found.stderr):
            return False
        while self._looks and now + self.last / 2 >= self._looks[0][0]:
            limit = self._looks.pop(0)[1]
            if error <= limit or (found.draws >= _MANY_DRAWS and limit >= _FAIR):
                return True
        return is_lost


def _stderr_on(subset: Subset, found: Estimate) -> float:
    """The error from the probes, and from the examples that the subset lacks."""
    stderr = found.stderr
    if math.isinf(stderr):  # a single probe: its error is part of the examples' scatter
        stderr = found.sample_stderr
    elif subset.share < 1:
        stderr = math.hypot(stderr, math.sqrt(1 - subset.share) * found.sample_stderr)
    return math.inf if math.isnan(stderr) else stderr


def _error_share(stderr: float, value: float) -> float:
    """An error that is not known counts as infinite."""
    if not stderr:
        return 0.0
    return stderr / abs(value) if value and math.isfinite(stderr + value) else math.inf
