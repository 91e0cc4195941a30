"""The files that a call writes: the model, and side files such as the page and the report."""

from __future__ import annotations

import contextlib
import os
import pathlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from onnxfix._deploy import page, triton
from onnxfix._deploy.picture import Pictures
from onnxfix._driver import constants
from onnxfix._driver.request import read_request
from onnxfix._driver.several import Result
from onnxfix._errors import InputError, OptionError
from onnxfix._files import (
    Document,
    audience_of,
    check_destination,
    check_side_file,
    destination_for,
    text_written_after,
)
from onnxfix._options import Options

Path = str | os.PathLike[str]


@dataclass(frozen=True)
class Outputs:
    """Where the model and the JSON report go. The options name the other side files."""

    model: Path | None = None
    report: Path | None = None
    later: Sequence[Path] = ()  # that the caller writes, once it has checked several models

    def paths(self, source: Any, options: Options, check_only: bool) -> list[Path]:
        """Return all that are to be written. Only the model may replace an input, its source."""
        if check_only and options.triton_config:
            raise OptionError(
                "triton_config", "describes a repaired model, and a check writes none"
            )
        named = {
            "triton_config": options.triton_config,
            "html": options.html,
            "report": self.report,
        }
        side_files = {name: path for name, path in named.items() if path is not None}
        wanted = [path for path in (self.model, *side_files.values()) if path is not None]
        for path in wanted:
            check_destination(path)
            if os.path.realpath(path) in _files(options.also):
                raise InputError(
                    f"{os.fspath(path)} is one of the exports, and would be overwritten"
                )
        stored = list(filter(constants.is_file, options.constants.values()))
        taken = _files(options.inputs, options.expect, options.custom_ops, stored)
        if self.model is not None and os.path.realpath(self.model) in taken:
            raise InputError(
                f"{os.fspath(self.model)} is one of the inputs, and would be overwritten"
            )
        taken |= _files(source, self.model)
        taken |= {path + suffix for path in _files(self.model) for suffix in (".data", "_data")}
        for name, path in side_files.items():
            if os.path.realpath(path) in taken:
                raise OptionError(name, f"would overwrite {os.fspath(path)}")
            check_side_file(path)
            taken.add(os.path.realpath(path))
        return [*wanted, *self.later]

    def write(self, result: Result, options: Options, sources: Sequence[Document]) -> None:
        """Save the model, if there is one. The side files appear only once that has succeeded."""
        texts, audience = dict(self._side_files(result, options, sources[0])), audience_of(sources)
        with contextlib.ExitStack() as stack:
            for path, text in texts.items():
                stack.enter_context(text_written_after(path, text, audience))
            if result.model is not None and self.model is not None:
                destination = destination_for(self.model, sources, map(pathlib.Path, texts))
                result.document.save(result.model, destination)

    def _side_files(
        self, result: Result, options: Options, source: Document
    ) -> Iterator[tuple[Path, str]]:
        if options.triton_config is not None and result.model is not None:
            yield options.triton_config, triton.config(result.model, result.report)
        if options.html is not None:
            title = source.provenance.path.name if source.provenance.path else ""
            yield options.html, page.render(result.report, _pictures(result, options), title)
        if self.report is not None:
            yield self.report, result.report.to_json() + "\n"


def _files(*given: Any) -> set[str]:
    listed = (item for one in given for item in (one if isinstance(one, list | tuple) else [one]))
    paths = (os.fsdecode(item) for item in listed if isinstance(item, str | os.PathLike))
    return {os.path.realpath(path) for path in paths if "\0" not in path}


def _pictures(result: Result, options: Options) -> Pictures:
    original, model = result.document.model, result.model
    request = read_request(original, replace(options, traced={}, ranges={}, batch=None))
    repaired = None if model is None else (model, read_request(model, Options()))
    return Pictures((original, request), repaired)
