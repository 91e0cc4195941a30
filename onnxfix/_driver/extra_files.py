"""The files that a repair may write besides the model: the page, and Triton's configuration."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from onnxfix._deploy import page, triton
from onnxfix._deploy.picture import Pictures
from onnxfix._driver.request import read_request
from onnxfix._driver.several import Result
from onnxfix._errors import OptionError
from onnxfix._files import check_destination, write_text
from onnxfix._options import Options

Path = str | os.PathLike[str]


def paths(
    source: Any, options: Options, destinations: Sequence[Path], check_only: bool
) -> list[Path]:
    """Those that were asked for. None may take the place of another file of the call."""
    if options.triton_config is None and options.html is None:
        return []
    if check_only and options.triton_config:
        raise OptionError("triton_config", "describes a repaired model, and a check writes none")
    given = (options.inputs, options.expect, options.custom_ops, source, destinations)
    listed = (item for one in given for item in (one if isinstance(one, list | tuple) else [one]))
    taken = {os.path.realpath(item) for item in listed if isinstance(item, str | os.PathLike)}
    taken |= {f"{os.path.realpath(path)}.data" for path in destinations}
    extras = {name: getattr(options, name) for name in ("triton_config", "html")}
    for name, path in ((name, path) for name, path in extras.items() if path is not None):
        check_destination(path)
        if os.path.realpath(path) in taken:
            raise OptionError(name, f"would overwrite {os.fspath(path)}")
        taken.add(os.path.realpath(path))
    return list(filter(None, extras.values()))


@contextlib.contextmanager
def written(result: Result, options: Options, source: Any) -> Iterator[None]:
    """The block saves the model. The configuration is made before it, and written after it."""
    model, path = result.model, options.triton_config
    config = None if model is None or path is None else triton.config(model, result.report)
    if options.html is not None:
        title = os.path.basename(source) if isinstance(source, str | os.PathLike) else ""
        write_text(options.html, page.render(result.report, _pictures(result, options), title))
    yield
    if config is not None and path is not None:
        write_text(path, config)


def _pictures(result: Result, options: Options) -> Pictures:
    original, model = result.document.model, result.model
    request = read_request(original, replace(options, traced={}, ranges={}, batch=None))
    repaired = None if model is None else (model, read_request(model, Options()))
    return Pictures((original, request), repaired)
