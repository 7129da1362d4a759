"""Describes the public interface as plain data, and stores objects as a user would.

``python -m tests.released FOLDER`` wrote the ``*_v1`` interface and pickle fixtures, at commit
94ebcbf. A later release adds files beside them, and never rewrites them.
"""

import dataclasses
import inspect
import json
import pickle
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

import labelnoise_torch as ln

from .training import FLIP, Classifier, blobs, loader, trainer

MONITORS = ["HessianTraceMonitor", "ManifoldDistanceMonitor", "SpectrumMonitor", "LimitMonitor"]


class Configured(Classifier):
    def __init__(self, noise):
        super().__init__(noise)
        self.save_hyperparameters()


def arguments(function):
    """Each argument's name, kind and default. A monitor's ``**kwargs`` are those of its base."""
    found = list(inspect.signature(function).parameters.values())
    if inspect.isclass(function) and found and found[-1].kind is found[-1].VAR_KEYWORD:
        shared = list(inspect.signature(function.__base__).parameters.values())
        found = found[:-1] + shared[1:]
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in found]


def own_members(kind):
    return {name: member for name, member in vars(kind).items() if not name.startswith("_")}


def signatures():
    found = {}
    for owner, prefix in ((ln, ""), (ln.problems, "problems.")):
        for name in owner.__all__:
            value = getattr(owner, name)
            if callable(value) and not (inspect.isclass(value) and issubclass(value, Exception)):
                found[prefix + name] = arguments(value)
            for member in own_members(value) if inspect.isclass(value) else ():
                if name not in MONITORS and inspect.isroutine(getattr(value, member)):
                    found[f"{prefix}{name}.{member}"] = arguments(getattr(value, member))
    return found


def results():
    circle = ln.problems.Circle().objective()
    diffusion, manifold = ln.LimitingDiffusion(circle, ln.IsotropicNoise(1)), ln.Manifold(circle)
    return {
        "trace": ln.hessian_trace(circle),
        "eigenvalues": ln.top_eigenvalues(circle, seed=0),
        "density": ln.spectral_density(circle, steps=2, seed=0),
        "distance": manifold.distance(1.01 * circle.point()),
        "diagnosis": manifold.diagnose(),
        "drift": diffusion.drift(),
        "trajectory": diffusion.simulate([0.01], seed=0),
    }


def result_fields():
    return {
        name: {
            "fields": [field.name for field in dataclasses.fields(result)],
            "members": sorted(own_members(type(result))),
        }
        for name, result in results().items()
    }


def logged_keys():
    runner = trainer(max_steps=2, callbacks=[getattr(ln, name)(2) for name in MONITORS])
    runner.fit(Classifier(), loader(4, 2))
    return sorted(runner.callback_metrics)


def noisy_step(model, optimizer):
    x, y = blobs()
    optimizer.zero_grad()
    with optimizer.noisy():
        F.cross_entropy(model(x), y).backward()
    optimizer.step()


def stored_objects():
    model = torch.nn.Linear(4, 3)
    sgd = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    optimizer = ln.NoisyOptimizer(sgd, FLIP, seed=3)
    noisy_step(model, optimizer)
    following = pickle.loads(pickle.dumps((model, optimizer)))
    noisy_step(*following)
    try:
        ln.Manifold(ln.problems.Circle().objective()).tangent(torch.ones(2), torch.ones(2))
    except ValueError as raised:
        error = raised
    olm = ln.problems.OLM(3, 5, 1, seed=0)
    return {
        "run": (model, optimizer),
        "next_weight": following[0].weight.detach(),
        "noises": [ln.LabelNoise(std=0.5, distribution="gaussian"), ln.IsotropicNoise(0.1)],
        "monitors": [getattr(ln, name)(2, prefix="a/") for name in MONITORS],
        "problems": [olm, olm.model(), ln.problems.Motor(5), ln.problems.Circle()],
        "results": results(),
        "error": error,
    }


def main(folder):
    interface = {"signatures": signatures(), "results": result_fields(), "keys": logged_keys()}
    lines = [
        f' "{part}": {json.dumps(entries)}'
        if isinstance(entries, list)
        else f' "{part}": {{\n'
        + ",\n".join(f'  "{name}": {json.dumps(entry)}' for name, entry in entries.items())
        + "\n }"
        for part, entries in interface.items()
    ]
    (folder / "interface_v1.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    torch.save(stored_objects(), folder / "objects_v1.pt")
    runner = trainer(max_steps=1)
    runner.fit(Configured(FLIP), loader())
    runner.save_checkpoint(folder / "hyperparameters_v1.ckpt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
