"""Repair random programs and count the verdicts, or show one program."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import onnx

from . import asks
from .choices import Choices
from .export import trace
from .program import draw
from .runner import run_seeds
from .summary import summarise
from .trial import MODES, trial


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generated", description=__doc__)
    parser.add_argument("--programs", type=int, default=200, metavar="N", help="default: 200")
    parser.add_argument("--start", type=int, default=0, metavar="SEED", help="the first seed")
    parser.add_argument(
        "--mode", choices=MODES, action="append", help="may be repeated (default: each)"
    )
    parser.add_argument("--jobs", type=int, default=2, help="worker processes (default: 2)")
    parser.add_argument("--show", type=int, metavar="SEED", help="print one case in full")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every case here")
    args = parser.parse_args()
    if args.jobs < 1 or args.programs < 1:
        parser.error("--jobs and --programs must be at least 1")
    modes = args.mode or MODES
    if args.show is not None:
        show(args.show, modes)
        return
    cases = []
    for case in run_seeds(range(args.start, args.start + args.programs), modes, args.jobs):
        cases.append(case)
        outcome = case.outcome
        if outcome.verdict != "right":
            print(
                case.seed,
                case.mode,
                f"({case.ask})",
                outcome.verdict,
                outcome.evidence,
                outcome.reason,
                flush=True,
            )
    print(f"\n{summarise(cases)}")
    if args.json:
        args.json.write_text(json.dumps([asdict(case) for case in cases], default=sorted))


def show(seed: int, modes: Sequence[str]) -> None:
    program = draw(Choices.from_seed(seed))
    model, optimiser = trace(program)
    print(f"{program}\n\noptimiser applied: {optimiser}\n{_compact(model)}", flush=True)
    for mode in modes:
        options = asks.make(program, model, mode).options
        shown = {name: options[name] for name in ("shapes", "ranges") if name in options}
        print(f"\n{mode}, given {asks.name_of(program, mode)}: {shown}", flush=True)
        outcome = trial(program, model, mode)
        print(f"{outcome.verdict} {outcome.evidence} {outcome.reason}\n{outcome.details}".strip())


def _compact(model: onnx.ModelProto) -> str:
    """ONNX text without annotations, with only the first values of each constant."""

    def constant(tensor: onnx.TensorProto) -> str:
        value = onnx.numpy_helper.to_array(tensor)
        head = value.ravel()[: 4 if value.dtype.kind == "f" else 16].tolist()
        shown = ", ".join(f"{v:.4g}" if isinstance(v, float) else str(v) for v in head)
        more = ", ..." if value.size > len(head) else ""
        return f"{value.dtype}{list(value.shape)} {{{shown}{more}}}"

    graph = model.graph
    lines = [f"input {onnx.helper.printable_value_info(x)}" for x in graph.input]
    lines += [f"{tensor.name} = {constant(tensor)}" for tensor in graph.initializer]
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            lines.append(f"{node.output[0]} = Constant {constant(node.attribute[0].t)}")
        else:
            lines.append(onnx.printer.to_text(node).strip())
    lines += [f"output {onnx.helper.printable_value_info(x)}" for x in graph.output]
    return "\n".join(lines)


if __name__ == "__main__":
    main()
