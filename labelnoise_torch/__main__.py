"""The ``labelnoise`` command. It imports torch only once there is work to do."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from . import __version__
from .support.commands import CommandError


def _steps(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a whole number of 1 or more, got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="labelnoise", description="Measure how flat a model is, and see noise flatten one."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    _add_measure(commands.add_parser)
    _add_demo(commands.add_parser)
    return parser


def _add_measure(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    measure = add_parser(
        "measure",
        help="measure the checkpoints of finished runs",
        description="Load each checkpoint and measure it, on the same examples. A second call "
        "measures only what is new. The exit status is 1 if a checkpoint could not be measured.",
    )
    add = measure.add_argument
    add("function", metavar="FILE.py:FUNCTION", help="or MODULE:FUNCTION. It returns an Objective")
    add("paths", metavar="PATH", type=Path, nargs="+", help="a checkpoint, or a folder of them")
    add(
        "--out",
        metavar="DIR",
        type=Path,
        required=True,
        help="for measures.csv, measures.png and TensorBoard events",
    )
    add(
        "--measures",
        nargs="+",
        default=["trace"],
        choices=["trace", "relative_trace", "top_eigenvalue", "distance", "loss"],
        metavar="NAME",
        help="any of %(choices)s (default: trace)",
    )
    add("--key", help="which weights to take where a checkpoint has several, such as ema")
    add("--rtol", type=float, default=0.01, help="the relative error (default: %(default)s)")
    add("--seed", type=int, default=0, help="of the probes (default: 0)")


def _add_demo(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    demo = add_parser(
        "demo",
        help="train with and without noise, and watch the trace of the Hessian",
        description="digits and fashion-mnist fit a network, then go on with no noise, label noise "
        "and isotropic noise. sparse recovers a sparse vector, beside the limit's prediction.",
    )
    problems = ["digits", "fashion-mnist", "sparse"]
    demo.add_argument(
        "problem", nargs="?", default="digits", choices=problems, help="default: digits"
    )
    demo.add_argument(
        "--steps", type=_steps, help="steps of each SGD run (default: 12000; sparse: 60000)"
    )
    demo.add_argument("--seed", type=int, default=0, help="default: 0")
    demo.add_argument("--logdir", type=Path, default="labelnoise_logs", help="default: %(default)s")
    demo.add_argument("--accelerator", default="cpu", help="cpu (default), cuda or auto")
    demo.add_argument(
        "--data-dir", type=Path, default="data", help="for Fashion-MNIST (default: data)"
    )


def _run(args: argparse.Namespace) -> int:
    if args.command == "measure":
        from .analysis import run_measure

        settings = args.measures, args.seed, args.rtol, args.key
        return run_measure(args.function, args.paths, args.out, *settings)
    from .demo.command import run_demo

    run_demo(args.problem, args.steps, args.seed, args.logdir, args.accelerator, args.data_dir)
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(arguments)
    try:
        return _run(args)
    except CommandError as error:
        print(f"labelnoise: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        folder = args.out if args.command == "measure" else args.logdir
        print(f"labelnoise: interrupted. The results so far are in {folder}.", file=sys.stderr)
        return 130


if __name__ == "__main__":
    sys.exit(main())
