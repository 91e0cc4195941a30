"""PyTorch exports that are dynamic as asked, or say why not."""

from importlib.util import find_spec as _find_spec

if _find_spec("torch") is None:
    raise ModuleNotFoundError(
        "onnxfix.torch needs PyTorch; install it with: pip install torch", name="torch"
    )

import torch as _torch

if _torch.__version__ < "2.9.0.dev0":  # it compares as a version, and 2.9.0a0 is before 2.9
    raise ImportError(f"onnxfix.torch needs PyTorch 2.9 or later, and this is {_torch.__version__}")

from onnxfix.torch._export import export
from onnxfix.torch._hook import hook
from onnxfix.torch._reports import reports
from onnxfix.torch._spec import dynamic_shapes

__all__ = ["dynamic_shapes", "export", "hook", "reports"]
