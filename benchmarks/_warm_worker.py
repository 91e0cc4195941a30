"""Imported by the process that runtimes are forked from, to do once what each would do first.

Registering ONNX's schemas takes 15 ms, and loading its reference evaluator 140 ms. No session of
the runtime is made here, since its threads would not survive a fork.
"""

import gc

import onnx
from onnx.reference import ReferenceEvaluator

from onnxfix._verify import worker

_HEADER = '<ir_version: 8, opset_import: ["": 18]>'
_MODEL = onnx.parser.parse_model(_HEADER + " g (float[1] x) => (float[1] y) { y = Relu(x) }")

worker.Worker().check(_MODEL.SerializeToString())
ReferenceEvaluator(_MODEL)
gc.freeze()
