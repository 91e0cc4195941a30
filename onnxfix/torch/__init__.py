"""PyTorch exports that are dynamic as asked, or say why not."""

from importlib.util import find_spec as _find_spec

if _find_spec("torch") is None:
    raise ModuleNotFoundError(
        "onnxfix.torch needs PyTorch; install it with: pip install torch", name="torch"
    )

from onnxfix.torch._export import export
from onnxfix.torch._hook import hook
from onnxfix.torch._reports import reports
from onnxfix.torch._spec import dynamic_shapes

__all__ = ["dynamic_shapes", "export", "hook", "reports"]
