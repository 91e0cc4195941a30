"""Keras 3 on TensorFlow, converted by tf2onnx directly or by way of TFLite."""

from pathlib import Path

import keras
import numpy as np
import onnx_ir as ir
import tensorflow as tf
import tf2onnx

from benchmarks.sweep.family import Family, Feed

OPSET = 17


class Source:
    """A family's `make` gives a function from symbolic inputs to the output."""

    def __init__(self, family: Family) -> None:
        keras.utils.set_random_seed(0)
        example = family.feed({**family.traced, "batch": 4})
        inputs = [
            keras.Input([None if isinstance(d, str) else d for d in x.dims[1:]], dtype=array.dtype)
            for x, array in zip(family.inputs.values(), example.values(), strict=True)
        ]
        self._model = keras.Model(inputs, family.make()(*inputs))
        for layer in self._model._flatten_layers():
            if isinstance(layer, keras.layers.BatchNormalization):
                layer.momentum = 0.0  # so that one step gives it the scale of what reaches it
        self._model(list(example.values()), training=True)

    def answer(self, feed: Feed) -> list[np.ndarray] | None:
        try:
            return [np.asarray(self._model(list(feed.values())))]
        except (ValueError, tf.errors.InvalidArgumentError):
            return None

    def export(self, exporter: str, feed: Feed, path: Path) -> None:
        if exporter == "tflite":
            inputs = [keras.Input(batch_shape=a.shape, dtype=a.dtype) for a in feed.values()]
            static, lite = keras.Model(inputs, self._model(inputs)), path.with_suffix(".tflite")
            lite.write_bytes(tf.lite.TFLiteConverter.from_keras_model(static).convert())
            proto, _ = tf2onnx.convert.from_tflite(str(lite), opset=OPSET)
        else:
            specs = [tf.TensorSpec(array.shape, array.dtype, name) for name, array in feed.items()]
            function = tf.function(lambda *inputs: self._model(list(inputs)))
            proto, _ = tf2onnx.convert.from_function(function, specs, opset=OPSET)
        model = ir.from_proto(proto)
        for value, name in zip(model.graph.inputs, feed, strict=True):
            value.name = name
        model.graph.outputs[0].name = "output"  # TFLite numbers it anew in each export
        ir.save(model, path)
