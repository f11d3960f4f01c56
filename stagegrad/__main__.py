"""`python -m stagegrad`: a report for bug reports, and the `estimate` command."""

import argparse
import math
import platform
import sys
import traceback
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path

from stagegrad import __version__, _install
from stagegrad._numbers import parse_size


def _built_against() -> str:
    built = _install.built_for()
    return f"torch {built.VERSION} ({built.GIT_VERSION[:8]})"


def _running_with() -> str:
    import torch

    return f"torch {torch.__version__} ({torch.version.git_version[:8]})"


def _extension() -> str:
    _install.load_core()
    return "loads"


def _self_test() -> str:
    import torch

    from stagegrad._check.check import check

    results = []
    for device in ["cpu", *["cuda"] * torch.cuda.is_available()]:
        first, second = (torch.nn.Linear(8, 8, device=device) for _ in range(2))
        model = torch.nn.Sequential(first, torch.nn.Tanh(), second)
        x = torch.randn(4, 8, device=device, requires_grad=True)
        report = check(lambda model=model, x=x: (model(x), x))  # type: ignore[misc]
        if not report.ok or report.flops_in_b != report.flops_in_w:
            raise AssertionError(f"on {device}:\n{report}")
        results.append(f"passed on {device}")
    return ", ".join(results)


def _report(label: str, find: Callable[[], str]) -> bool:
    try:
        print(f"{label:<15}{find()}")
    except Exception as error:
        print(f"{label:<15}FAILED: {''.join(traceback.format_exception_only(error)).strip()}")
        if error.__cause__:
            print(f"{'':<15}caused by: {error.__cause__}")
        return False
    return True


def _report_installation() -> int:
    _report("stagegrad", lambda: __version__)
    _report("Python", lambda: f"{platform.python_version()} on {platform.platform()}")
    _report("numpy", lambda: str(import_module("numpy").__version__))
    _report("built against", _built_against)
    _report("running with", _running_with)
    return 0 if _report("extension", _extension) and _report("self-test", _self_test) else 1


def _number(
    kind: type[int | float], least: float, most: float = math.inf
) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if least <= (value := kind(text)) <= most and math.isfinite(value):
                return value
        except (ValueError, OverflowError):
            pass
        wanted = "a whole number" if kind is int else "a number"
        span = f"of at least {least:g}" if most == math.inf else f"from {least:g} to {most:,}"
        raise argparse.ArgumentTypeError(f"must be {wanted} {span}, not {text!r}")

    return parse


def _size(text: str) -> int:
    try:
        return parse_size(text, "")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).strip()) from None


def _output(text: str) -> Path:
    path = Path(text).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"must be a file in a folder that exists, not {text!r}")
    return path


def _picture(text: str) -> Path:
    if Path(text).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"must end in .png, .svg or .pdf, not {text!r}")
    return _output(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m stagegrad",
        description="Without a command, print versions and run a short self-test.",
    )
    summary = "model a language model's step under torch's schedules and under a fitted one"
    estimate = parser.add_subparsers(dest="command").add_parser(
        "estimate", help=summary, description=f"Without a cluster or weights, {summary}."
    )
    estimate.add_argument("config", help="a transformers config.json, its folder, or a Hub name")
    count, amount, rate = _number(int, 1), _number(float, 0, 10**9), _number(float, 1e-6)

    def option(
        name: str, kind: Callable[[str], object], unit: str, text: str, default: object = ...
    ) -> None:
        text += "" if default in (None, ...) else f" (default: {default})"
        estimate.add_argument(
            name, type=kind, metavar=unit, help=text, default=default, required=default is ...
        )

    option("--ranks", count, "N", "ranks in the pipeline")
    option("--microbatches", count, "N", "microbatches in a step")
    option("--tokens", _number(int, 1, 2**24), "N", "tokens in a sequence")
    option("--sequences", _number(int, 1, 2**16), "N", "sequences in a microbatch", 1)
    option("--memory", _size, "SIZE", "memory of a rank, such as 80GiB (default: no limit)", None)
    estimate.add_argument("--checkpoint", action="store_true", help="checkpoint every block")
    estimate.add_argument(
        "--no-recompute",
        action="store_true",
        help="keep the fitted schedule from recomputing, as --checkpoint and --csv do too",
    )
    estimate.add_argument(
        "--spread-output",
        action="store_true",
        help="cut the head into slices of the vocabulary, in the fitted schedule",
    )
    option("--tflops", rate, "X", "TFLOP/s that a rank sustains", 400)
    option("--memory-bandwidth", rate, "X", "GB/s within a rank, for recomputed norms", 2500)
    option("--link", rate, "X", "GB/s between two ranks", 25)
    option("--latency", amount, "X", "microseconds that any message takes", 20)
    option("--overhead", amount, "X", "microseconds that any pass of a stage takes", 100)
    held = "bytes of weight, gradient and optimizer state"
    option("--bytes-per-parameter", _number(float, 0, 1000), "X", held, 16)
    estimate.add_argument(
        "--dtype",
        choices=["bfloat16", "float16", "float32"],
        default="bfloat16",
        help="of the weights and activations (default: bfloat16)",
    )
    estimate.add_argument("--placement", choices=["line", "v", "loop"], help="fit only this one")
    option("--stages-per-rank", count, "N", "fit only this many stages on a rank", None)
    option("--csv", _output, "FILE", "write the fitted schedule for torch's runtime", None)
    option("--timeline", _picture, "FILE", "draw it, as .png, .svg or .pdf", None)
    estimate.add_argument("--json", action="store_true", help="print the figures as JSON")
    return parser


def _estimate(options: argparse.Namespace) -> int:
    try:
        _install.load_core()
        from stagegrad.schedules.estimate import estimate

        for line in estimate(options):
            print(line)
    except (ImportError, OSError, ValueError) as error:
        print(f"python -m stagegrad estimate: error: {error}", file=sys.stderr)
        return 1
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return 0 if all is well."""
    options = _parser().parse_args(arguments)
    return _estimate(options) if options.command else _report_installation()


if __name__ == "__main__":
    sys.exit(main())
