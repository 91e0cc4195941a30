"""Measure onnxfix against its bars. The exit status is 1 if a bar is missed."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks._cache import add_cache_option
from benchmarks.speed import (
    bert,
    large,
    latency,
    nodes,
    quantized,
    refusal,
    scaling,
    startup,
    steps,
    tensors,
    voices,
)
from benchmarks.speed.figures import Figure, MeasurementError

MEASUREMENTS = {
    "bert": bert,
    "large": large,
    "nodes": nodes,
    "scaling": scaling,
    "tensors": tensors,
    "refusal": refusal,
    "voices": voices,
    "latency": latency,
    "quantized": quantized,
    "steps": steps,
    "startup": startup,
}


def _print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _cells(figure: Figure) -> list[str]:
    digits = {"s": 2, "ms": 2, "MB": 0}[figure.unit]
    amounts = [f"{amount:.{digits}f} {figure.unit}" for amount in (figure.value, figure.reference)]
    bar = [f"{figure.bar:g}", "missed" if figure.missed else "met"] if figure.bar else ["", ""]
    return [figure.what, *amounts, f"{figure.ratio:.3f}", *bar]


def _measure(name: str, cache: Path) -> bool:
    """Print the rows of one measurement, and say whether it met its bars."""
    met = True
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        try:
            for figure in MEASUREMENTS[name].measure(cache, Path(scratch)):
                _print_row(name, *_cells(figure))
                met &= not figure.missed
        except MeasurementError as error:
            _print_row(name, str(error), "", "", "", "", "failed")
            return False
    return met


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"any of {', '.join(MEASUREMENTS)} (default: all)"
    )
    parser.add_argument("--build", action="store_true", help="only make the models")
    add_cache_option(parser)
    args = parser.parse_args()
    names = args.names or list(MEASUREMENTS)
    if unknown := [name for name in names if name not in MEASUREMENTS]:
        parser.error(f"no measurement is named {unknown[0]}; choose from {', '.join(MEASUREMENTS)}")
    args.cache.mkdir(parents=True, exist_ok=True)
    for name in names:
        MEASUREMENTS[name].prepare(args.cache)
    if args.build:
        return 0
    _print_row("Name", "What", "Figure", "Against", "Ratio", "Bar", "Result")
    _print_row("---", "---", "---:", "---:", "---:", "---:", "---")
    met = [_measure(name, args.cache) for name in names]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
