"""Monte Carlo for the trace, with the probes going where the variance is."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from tqdm import tqdm

from ...support.progress import progress
from ...support.randomness import generator_for
from ..session import Session, divided
from .estimate import REPORTING_LEVEL, STOPPING_LEVEL, Estimate
from .sampler import PARTS, Sampler, Summary
from .strata import worthwhile_strata
from .tally import TRUSTED_COUNT

_COSTS = {"norms": 1.0, "remainder": 2.5, "whole": 3.5}
# Norms get their error from many examples at once. Plain probes are skewed, and need more.
_PILOTS = {"norms": 2, "remainder": 3, "whole": 12}

Key = tuple[Sampler, str]


def sampled_trace(session: Session, split: bool, rtol: float, budget: int, seed: int) -> Estimate:
    """``tr G + tr R`` wherever a batch allows it, if ``split``; otherwise plain Hutchinson."""
    generator = generator_for(session.x.device, seed, session.ranks.index)
    pilots = {part: min(pilot, budget) for part, pilot in _PILOTS.items()}
    is_single = not session.ranks.total(not session.is_single)
    with progress("Hessian trace", unit=" probes") as bar:
        whole = Sampler(session, split, generator)
        whole.sample(pilots, bar)
        summaries = {whole: whole.summary()}
        if not _is_precise(summaries, rtol) and budget > _PILOTS["remainder"]:
            strata = worthwhile_strata(session, whole.profiles, _target(summaries, rtol))
            summaries = _piloted(whole, summaries[whole], strata, generator, bar) or summaries
        while budget > 1 and not _is_precise(summaries, rtol):
            counts = _next_counts(summaries, _target(summaries, rtol), budget, is_single)
            grown = [sampler for sampler in summaries if counts[sampler] != sampler.counts]
            if not grown:
                break
            for sampler in grown:
                sampler.sample(counts[sampler], bar)
                summaries[sampler] = sampler.summary()
    weight = sum(summary.weight for summary in summaries.values())
    shares = divided(torch.stack([s.by_parameter for s in summaries.values()]).sum(0), weight)
    value = shares.sum().item()
    stderr = math.sqrt(sum(_widened(summaries, REPORTING_LEVEL).values())) / weight
    named = dict(zip(session.loss.sandbox.names, shares.tolist(), strict=True))
    probes = max(
        sum(max((tally.passes for tally in s.tallies[part].values()), default=0) for part in PARTS)
        for s in summaries
    )
    return Estimate(value, stderr, stderr <= rtol * abs(value), named, _route(summaries), probes)


def _target(summaries: dict[Sampler, Summary], rtol: float) -> float:
    return (rtol * sum(s.by_parameter.sum().item() for s in summaries.values())) ** 2


def _widened(summaries: dict[Sampler, Summary], level: float) -> dict[Key, float]:
    return {
        (sampler, part): summary.widened(part, level)
        for sampler, summary in summaries.items()
        for part in PARTS
    }


def _is_precise(summaries: dict[Sampler, Summary], rtol: float) -> bool:
    return sum(_widened(summaries, STOPPING_LEVEL).values()) <= _target(summaries, rtol)


def _piloted(
    whole: Sampler,
    summary: Summary,
    strata: list[tuple[Iterable[Any], float]],
    generator: torch.Generator,
    bar: tqdm,
) -> dict[Sampler, Summary]:
    """Start afresh on the strata, as the samples that chose them would bias them.

    Returns nothing unless the strata's losses add up to the whole: not every batch can be cut.
    """
    if not strata:
        return {}
    session = whole.session
    whole.sweep.release()
    samplers = [Sampler(session.over(batches), True, generator, cost) for batches, cost in strata]
    failed = False
    try:
        for sampler in samplers:
            sampler.sample(whole.counts, bar)
    except Exception:
        failed = True
    if session.ranks.total(failed):
        return {}
    summaries = {sampler: sampler.summary() for sampler in samplers}
    weight, loss = (
        sum(getattr(s, name) for s in summaries.values()) for name in ("weight", "loss")
    )
    adds_up = math.isclose(weight, summary.weight, rel_tol=1e-5)
    return summaries if adds_up and math.isclose(loss, summary.loss, rel_tol=1e-4) else {}


def _next_counts(
    summaries: dict[Sampler, Summary], target: float, budget: int, is_single: bool
) -> dict[Sampler, dict[str, int]]:
    """Neyman's allocation: probes in proportion to deviation over the root of cost."""
    costs = {(s, part): s.cost * _COSTS[part] for s in summaries for part in PARTS}
    deviations = {(s, p): math.sqrt(summaries[s].variances[p] * s.counts[p]) for s, p in costs}
    effort = sum(deviations[key] * math.sqrt(cost) for key, cost in costs.items())
    # Another round over streamed data repeats its forward passes, so it aims a little beyond.
    margin, growth = (1.0, 4) if is_single else (1.3, 16)
    wanted = {sampler: dict(sampler.counts) for sampler in summaries}
    for (sampler, part), cost in costs.items():
        need = margin * deviations[sampler, part] * effort / math.sqrt(cost) / max(target, 1e-300)
        count = sampler.counts[part]
        most = growth * count + 4
        if part == "remainder" and count < TRUSTED_COUNT and not is_single:
            most = TRUSTED_COUNT  # until then its variance is a bound, which can be far too high
        wanted[sampler][part] = max(count, math.ceil(min(need, most, budget)))
    if all(wanted[sampler] == sampler.counts for sampler in summaries):
        # The variances are low enough, but rest on too few probes to be trusted.
        widened = _widened(summaries, STOPPING_LEVEL)
        unspent = {(s, p): variance for (s, p), variance in widened.items() if s.counts[p] < budget}
        if sum(unspent.values()) > 0.1 * sum(widened.values()):
            sampler, part = max(unspent, key=lambda k: unspent[k] / (k[0].counts[k[1]] * costs[k]))
            count = sampler.counts[part]
            wanted[sampler][part] = min(budget, count + max(1, count // (16 if is_single else 2)))
    return wanted


def _route(samplers: Iterable[Sampler]) -> str:
    tallies = {part: [t for s in samplers for t in s.tallies[part].values()] for part in PARTS}
    words = []
    if tallies["norms"]:
        is_exact = all(tally.is_exact for tally in tallies["norms"])
        words.append(f"{'exact' if is_exact else 'sampled'} per-example Gauss-Newton norms")
        if any(sampler.has_pooled for sampler in samplers):
            words.append("whole-batch norms where examples interact or cannot be told apart")
        kind = "stratified Hutchinson" if len(list(samplers)) > 1 else "Hutchinson"
        words.append(f"{kind} on the remainder" if tallies["remainder"] else "no remainder")
    return " + ".join(words + ["Hutchinson"] * bool(tallies["whole"]))
