"""The trace from every diagonal entry: one product for each parameter."""

import torch

from ...support.progress import progress
from ..hessian import hessian
from ..session import Session
from .estimate import Estimate
from .remainder import by_parameter

LIMIT = 50_000
_ROWS_PER_PASS = 128


def exact_trace(session: Session) -> Estimate:
    x, sandbox, product = session.x, session.loss.sandbox, hessian(session)
    diagonal = torch.empty_like(x)
    with progress("exact Hessian trace", len(x)) as bar:
        for start in range(0, len(x), _ROWS_PER_PASS):
            rows = x.new_zeros(min(_ROWS_PER_PASS, len(x) - start), len(x))
            rows.diagonal(start).fill_(1)
            diagonal[start : start + len(rows)] = product(rows).diagonal(start)
            bar.update(len(rows))
    shares = by_parameter(diagonal.cpu().double(), sandbox.sizes)
    named = dict(zip(sandbox.names, shares.tolist(), strict=True))
    return Estimate(shares.sum().item(), 0.0, True, named, "exact", len(x))
