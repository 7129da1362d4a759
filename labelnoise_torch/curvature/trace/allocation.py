"""Monte Carlo for the trace, with the probes going where the variance is."""

import math

from ...objective import EMPTY, PointLoss
from ...support.progress import progress
from .estimate import Estimate
from .focus import worthwhile_plan
from .sample_error import sample_stderr
from .sampler import Request, Sampler, Summary
from .split import NORMS, PARTS
from .tally import TRUSTED_COUNT

# Of a probe, in backward passes.
_COSTS = {"norms": 1.0, "concave": 1.0, "remainder": 2.0, "hard": 2.0, "whole": 3.5}
_RIDE_COST = 0.2
# Most parts get their error from many examples at once. Plain probes are skewed, and need more.
_PILOTS = {"norms": 2, "concave": 2, "remainder": 2, "hard": 2, "whole": 12}
# One in so many of the passes that hard examples would need goes to find their main directions.
_PASSES_PER_SKETCH, _LONGEST_SKETCH = 7, 4
# How far beyond the need a round aims, and the most that it may multiply the probes. Another round
# over streamed data repeats its forward passes, so there it is bolder.
_HELD_ROUND, _STREAMED_ROUND = (1.0, 4), (1.3, 16)
# Parts that still have budget get more only if they hold this share of the variance.
_WORTH_SPENDING = 0.1


def sampled_trace(loss: PointLoss, request: Request, may_split: bool = True) -> Estimate:
    """``tr G + tr R`` wherever a batch allows it, if ``may_split``; otherwise plain Hutchinson."""
    sampler, rtol, budgets = Sampler(loss, request, may_split), request.rtol, request.budgets
    pilots = {part: min(pilot, budgets[part]) for part, pilot in _PILOTS.items()}
    is_single, costs = not loss.ranks.total(not loss.is_single), dict(_COSTS)
    with progress("Hessian trace", unit=" probes") as bar:
        sampler.sample(pilots, bar)
        summary = sampler.summary()
        if not _is_precise(summary, rtol) and _rearranged(sampler, summary, request, costs):
            sampler.sample(pilots, bar)
            summary = sampler.summary()
        if is_single and (sketch := _sketch_length(summary, request)):
            sampler.deflate(sketch, bar)
            sampler.sample(pilots, bar)
            summary = sampler.summary()
        while min(budgets.values()) > 1 and not _is_precise(summary, rtol):
            counts = _next_counts(summary, sampler.counts, costs, rtol, budgets, is_single)
            if counts == sampler.counts:
                break
            sampler.sample(counts, bar)
            summary = sampler.summary()
    if not summary.weight:
        raise ValueError(EMPTY)
    shares = summary.by_parameter / summary.weight
    value = shares.sum().item()
    stderr = math.sqrt(sum(map(summary.widened, PARTS))) / summary.weight
    passes = (
        max((t.passes + t.set_up_passes for t in sampler.tallies[part].values()), default=0)
        for part in PARTS
    )
    return Estimate(
        value,
        stderr,
        stderr <= rtol * abs(value),
        loss.state.named(shares),
        _route(sampler, request.matrix),
        max(loss.ranks.gather(sum(passes))),
        sample_stderr(sampler.units(), loss.ranks),
    )


def _rearranged(
    sampler: Sampler, summary: Summary, request: Request, costs: dict[str, float]
) -> bool:
    """After the pilot, take the cheapest way to go on, and bring ``costs`` up to date."""
    ranks, found = sampler.loss.ranks, None
    if request.budgets["remainder"] > 2 * _PILOTS["remainder"]:
        found = worthwhile_plan(sampler.profiles, _target(summary, request.rtol), ranks)
    norms, remainder = (summary.variances[part] for part in ("norms", "remainder"))
    apart = (math.sqrt(norms * costs["norms"]) + math.sqrt(remainder * costs["remainder"])) ** 2
    is_cheaper = (norms + remainder) * (costs["remainder"] + _RIDE_COST) < apart
    sampler.ride(takes := is_cheaper and not found and ranks.total(len(sampler.rides)) > 0)
    if found:
        sampler.focus(found)
        costs["hard"] *= found.cost
    return takes or bool(found)


def _sketch_length(summary: Summary, request: Request) -> int:
    """The passes that are worth spending to find the main directions of the hard examples."""
    variance = summary.variances["hard"] * _PILOTS["hard"]
    needed = min(variance / max(_target(summary, request.rtol), 1e-300), request.budgets["hard"])
    return min(int(needed / _PASSES_PER_SKETCH), _LONGEST_SKETCH)


def _target(summary: Summary, rtol: float) -> float:
    return (rtol * summary.by_parameter.sum().item()) ** 2


def _is_precise(summary: Summary, rtol: float) -> bool:
    return sum(map(summary.widened, PARTS)) <= _target(summary, rtol)


def _next_counts(
    summary: Summary,
    counts: dict[str, int],
    costs: dict[str, float],
    rtol: float,
    budgets: dict[str, int],
    is_single: bool,
) -> dict[str, int]:
    """Neyman's allocation: probes in proportion to deviation over the root of cost."""
    deviations = {part: math.sqrt(summary.variances[part] * counts[part]) for part in PARTS}
    effort = sum(deviations[part] * math.sqrt(costs[part]) for part in PARTS)
    margin, growth = _HELD_ROUND if is_single else _STREAMED_ROUND
    target, wanted = max(_target(summary, rtol), 1e-300), dict(counts)
    for part, count in counts.items():
        need = margin * deviations[part] * effort / math.sqrt(costs[part]) / target
        most = growth * count + 4
        if part in summary.bounded and count < TRUSTED_COUNT:
            # Until then its variance is a bound, which can be far too high.
            if not is_single:
                most = TRUSTED_COUNT
            elif part not in NORMS or not summary.may_enumerate:
                most = count + 1
        wanted[part] = max(count, math.ceil(min(need, most, budgets[part])))
    if is_single and any(wanted[part] > counts[part] for part in NORMS):
        # Enumerating may take away all their variance, which leaves more room to the others.
        return counts | {part: wanted[part] for part in NORMS}
    if wanted == counts:
        # The variances are low enough, but rest on too few probes to be trusted.
        unspent = {part: summary.widened(part) for part in PARTS if counts[part] < budgets[part]}
        if sum(unspent.values()) > _WORTH_SPENDING * sum(map(summary.widened, PARTS)):
            part = max(unspent, key=lambda each: unspent[each] / (counts[each] * costs[each]))
            more = max(1, counts[part] // (16 if is_single else 2))
            wanted[part] = min(budgets[part], counts[part] + more)
    return wanted


def _route(sampler: Sampler, matrix: str) -> str:
    """What was done on any rank, in words."""
    used = {part for part in PARTS if sampler.tallies[part]}
    tallies = (tally for part in NORMS for tally in sampler.tallies[part].values())
    if not all(tally.is_exact for tally in tallies):
        used.add("sampled")
    notes = {
        "pooled": sampler.has_pooled,
        "head": sampler.has_exact_head,
        "rides": any(ride.is_taken for ride in sampler.rides.values()),
        "deflated": any(tally.set_up_passes for tally in sampler.tallies["hard"].values()),
    }
    used.update(filter(notes.__getitem__, notes))
    used, words = used.union(*sampler.loss.ranks.gather(used)), []
    if "norms" in used:
        how = "sampled" if used & {"sampled", "rides"} else "exact"
        words.append(
            f"{how} per-example Gauss-Newton norms"
            + " from the remainder's probes" * ("rides" in used)
        )
        if "head" in used and how == "sampled":
            words.append("the last layer in closed form")
        if "pooled" in used:
            words.append("whole-batch norms where examples interact or cannot be told apart")
        if matrix == "hessian":
            kind = "deflated, " * ("deflated" in used) + "stratified " * ("hard" in used)
            words.append(
                f"{kind}Hutchinson on the remainder" if "remainder" in used else "no remainder"
            )
    return " + ".join(words + ["Hutchinson"] * ("whole" in used))
