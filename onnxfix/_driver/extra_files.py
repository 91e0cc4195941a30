"""The files that a repair writes besides the model, such as the page and Triton's configuration."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from onnxfix._deploy import page, triton
from onnxfix._deploy.picture import Pictures
from onnxfix._driver.request import read_request
from onnxfix._driver.several import Result
from onnxfix._errors import InputError, OptionError
from onnxfix._files import check_destination, write_text
from onnxfix._options import Options

Path = str | os.PathLike[str]


def paths(
    source: Any, options: Options, destination: Path | None, report: Path | None, check_only: bool
) -> list[Path]:
    """All that are to be written. Only the model may take the place of a file, its source."""
    if check_only and options.triton_config:
        raise OptionError("triton_config", "describes a repaired model, and a check writes none")
    extras = {"triton_config": options.triton_config, "html": options.html, "report": report}
    wanted = [path for path in (destination, *extras.values()) if path is not None]
    for path in (path for path in wanted if os.path.realpath(path) in _files(options.also)):
        raise InputError(f"{os.fspath(path)} is one of the exports, and would be overwritten")
    if all(path is None for path in extras.values()):
        return wanted
    taken = _files(options.inputs, options.expect, options.custom_ops, source, destination)
    taken |= {f"{path}.data" for path in _files(destination)}
    for name, path in ((name, path) for name, path in extras.items() if path is not None):
        check_destination(path)
        if os.path.realpath(path) in taken:
            raise OptionError(name, f"would overwrite {os.fspath(path)}")
        taken.add(os.path.realpath(path))
    return wanted


def _files(*given: Any) -> set[str]:
    listed = (item for one in given for item in (one if isinstance(one, list | tuple) else [one]))
    return {os.path.realpath(item) for item in listed if isinstance(item, str | os.PathLike)}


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
