"""Keras 3: its applications and its layers, directly and by way of TFLite."""

import functools
from collections.abc import Callable
from typing import Any

from benchmarks.sweep.family import VOCABULARY, Family, Input

IMAGE = {"image": Input(("batch", "height", "width", 3))}
SIGNAL = {"signal": Input(("batch", "seq", 4))}


def _application(name: str, keras: Any, image: Any, **config: Any) -> Any:
    make = getattr(keras.applications, name)
    return make(include_top=False, weights=None, pooling="avg", **config)(image)


def _unet(keras: Any, x: Any) -> Any:
    layers, skips = keras.layers, []
    for width in (4, 8):
        skips.append(x := layers.SeparableConv2D(width, 3, padding="same", activation="relu")(x))
        x = layers.MaxPooling2D()(x)
    x = layers.Conv2DTranspose(8, 3, strides=2, padding="same")(x)
    x = layers.UpSampling2D()(layers.Concatenate()([x, skips.pop()]))
    return layers.Conv2D(2, 1, activation="softmax")(layers.Concatenate()([x, skips.pop()]))


def _autoencoder(keras: Any, x: Any) -> Any:
    layers = keras.layers
    x = layers.MaxPooling1D()(layers.Conv1D(8, 5, padding="same", activation="tanh")(x))
    return layers.Conv1D(4, 5, padding="same")(layers.UpSampling1D()(x))


def _temporal(keras: Any, x: Any) -> Any:
    for rate in (1, 2, 4):
        x += keras.layers.Conv1D(4, 3, dilation_rate=rate, padding="causal", activation="tanh")(x)
    return x


def _encoder(keras: Any, x: Any) -> Any:
    layers = keras.layers
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True))
    return layers.GlobalAveragePooling1D()(layers.Dense(6, "relu")(x))


def _masked_gru(keras: Any, ids: Any) -> Any:
    return keras.layers.GRU(6)(keras.layers.Embedding(VOCABULARY, 5, mask_zero=True)(ids))


def _bidirectional(keras: Any, x: Any) -> Any:
    return keras.layers.Bidirectional(keras.layers.LSTM(6, return_sequences=True))(x)


def _conv_lstm(keras: Any, x: Any) -> Any:
    return keras.layers.ConvLSTM1D(3, 3, padding="same", return_sequences=True)(x)


def _with_keras(build: Callable[..., Any]) -> Any:
    import keras

    return functools.partial(build, keras)


def _family(
    name: str, build: Callable[..., Any], inputs: dict[str, Input], is_same: bool = True
) -> Family:
    exporter = name.partition("/")[0]
    size, step = (64, 32) if inputs is IMAGE else (24, 4)
    make, padding = (
        functools.partial(_with_keras, build),
        {"same-padding": "same"} if is_same else {},
    )
    return Family(
        name, make, size, step, inputs, assume=padding, framework="keras", exporter=exporter
    )


EFFICIENT = functools.partial(_application, "EfficientNetV2B0", include_preprocessing=False)
FAMILIES = [
    _family("keras/MobileNetV3Small", functools.partial(_application, "MobileNetV3Small"), IMAGE),
    _family("keras/masked-gru", _masked_gru, {"ids": Input(("batch", "seq"), "padded")}),
    _family("keras/bidirectional-lstm", _bidirectional, SIGNAL),
    _family("keras/conv-lstm", _conv_lstm, {"frames": Input(("batch", "seq", 7, 2))}),
    _family("keras/autoencoder", _autoencoder, SIGNAL),
    _family("keras/encoder", _encoder, SIGNAL),
    _family("keras/unet", _unet, IMAGE),
    _family("keras/EfficientNetV2B0", EFFICIENT, IMAGE),
    # Its own ZeroPadding2D layers are no SAME padding, and TFLite folds them into the convolutions.
    _family("tflite/MobileNetV2", functools.partial(_application, "MobileNetV2"), IMAGE, False),
    _family("tflite/unet", _unet, IMAGE),
    _family("tflite/temporal", _temporal, SIGNAL),
    _family("tflite/autoencoder", _autoencoder, SIGNAL),
]
