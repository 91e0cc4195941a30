"""`python -m onnxfix.torch script.py ARGS`: run an export script under the hook."""

from __future__ import annotations

import argparse
import os
import runpy
import sys

from onnxfix._errors import OnnxfixError
from onnxfix._report import RepairError
from onnxfix.torch import hook, reports


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m onnxfix.torch",
        description="Run a script, and repair and check every model that it exports to ONNX.",
    )
    parser.add_argument("script", help="a Python file that calls torch.onnx.export")
    parser.add_argument("args", nargs=argparse.REMAINDER, help="passed on to the script")
    script = parser.parse_args(sys.argv[1:2]).script
    if not os.path.isfile(script):
        parser.error(f"there is no file {script!r}")
    sys.argv = sys.argv[1:]
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    failure = None
    with reports() as made, hook():
        try:
            runpy.run_path(script, run_name="__main__")
        except OnnxfixError as error:
            failure = error
        finally:
            for report in made:
                if report is not getattr(failure, "report", None):
                    print(report, file=sys.stderr)
    if failure is None:
        return 0
    print(f"onnxfix: {failure}", file=sys.stderr)
    return 1 if isinstance(failure, RepairError) else 2


if __name__ == "__main__":
    sys.exit(main())
