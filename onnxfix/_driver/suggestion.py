"""Find options with which part of a refused request succeeds, by trying them."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from onnxfix._budget import OutOfTimeError
from onnxfix._driver import followers
from onnxfix._driver.search import Attempt, Delivery, Failure, Search
from onnxfix._flags import spell_dim
from onnxfix._options import DECLARED, Options
from onnxfix._passes.sizes import same_padding
from onnxfix._shapes.guesses import LIMIT, Guess
from onnxfix._shapes.request import Request

MAX_FALLBACKS = 4
CHANGED = ("shapes", "ranges", "traced", "batch", "assume", "loop_batch")
UNSAID = ("axis", "also", "constants", "html", "triton_config", "rules", "reference")


def suggest(
    search: Search, failure: Failure, succeeds: Callable[[dict[str, Any]], bool]
) -> dict[str, Any]:
    """Return keywords for `repair`, or none if nothing that was tried succeeds.

    An attempt starts from the survey of the refused request, so a call with its keywords may still
    go another way. `succeeds` makes that call.
    """
    for attempt in _smaller_goals(failure):
        search.job.progress("looking for what would succeed")
        with contextlib.suppress(OutOfTimeError):
            while attempt.strategy is not None:
                if isinstance(result := search.attempt(attempt), Delivery):
                    keywords = keywords_for(attempt.request, attempt.options, result.loop.guesses)
                    if succeeds(keywords):
                        return keywords
                    break
                attempt = replace(attempt, rank=attempt.rank + 1)
    return {}


def as_called(options: Options, keywords: dict[str, Any]) -> Options:
    """Return the options of a call with these keywords, which keeps its arrays and functions."""
    blank = {name: getattr(Options(), name) for name in (*CHANGED, "axis", "default_batch")}
    changed = {name: value for name, value in keywords.items() if name in CHANGED}
    return replace(options, **blank | changed, suggest=False)


def _smaller_goals(failure: Failure) -> Iterator[Attempt]:
    start, options = failure.attempt.start, failure.attempt.options
    request = followers.derive(start.loop, failure.attempt.request)
    if any((g.code, g.taken) == (same_padding.CODE, LIMIT) for g in failure.loop.guesses):
        yield Attempt(
            start, request, replace(options, assume={**options.assume, same_padding.CODE: "same"})
        )
    if request.batch is not None and not options.loop_batch:
        yield Attempt(start, request, replace(options, loop_batch=True))
    for names in itertools.islice(_axes_to_fix(request, failure.refusal.axes), MAX_FALLBACKS):
        axes = [request.axes[name] for name in names]
        is_known = all(a.traced and all(abs(n - a.size) <= 1 for n in a.maybe_traced) for a in axes)
        if is_known and len(names) < len(request.independent):
            yield Attempt(start, request.fixing({n: request.axes[n].size for n in names}), options)


def _axes_to_fix(request: Request, at_fault: list[frozenset[str]]) -> Iterator[list[str]]:
    """Yield each length, all of them, and the batch. Lengths must concern every node at fault."""
    lengths = [name for name in request.independent if name != request.batch]
    for names in [*([name] for name in lengths), *([lengths] if len(lengths) > 1 else [])]:
        if all(axes.isdisjoint(lengths) or axes.intersection(names) for axes in at_fault):
            yield names
    if request.batch in request.independent:
        yield [request.batch or ""]


def keywords_for(request: Request, options: Options, guesses: Iterable[Guess]) -> dict[str, Any]:
    """Return all that a caller has to say for the repair that made these guesses."""
    pins = {name: axis.pin for name, axis in request.axes.items() if axis.pin}
    shapes = request.fixing(pins).bind().inputs
    free = request.axes.keys() - pins.keys()
    asked = {name for guess in guesses for name in (guess.id, guess.code)}
    keywords = {
        "shapes": {n: tuple(spell_dim(d.size) for d in dims) for n, dims in shapes.items() if dims},
        "ranges": {name: tuple(ends) for name, ends in options.ranges.items() if name in free},
        "traced": {name: size for name, size in options.traced.items() if name in request.axes},
        "batch": options.batch if options.batch in (*free, "none") else None,
        "assume": {name: choice for name, choice in options.assume.items() if name in asked},
        "loop_batch": options.loop_batch,
    }
    return {name: value for name, value in keywords.items() if value} | dict(_kept(options))


def _kept(options: Options) -> Iterator[tuple[str, Any]]:
    """Yield the other options that were given, as far as a command line can say them."""
    for name in (name for name in DECLARED if name not in CHANGED + UNSAID):
        value, default = getattr(options, name), getattr(Options(), name)
        if isinstance(default, tuple):
            paths = value if isinstance(value, list | tuple) else [value]
            if paths and all(isinstance(path, str | os.PathLike) for path in paths):
                yield name, tuple(map(os.fspath, paths))
        elif value != default:
            yield name, value.item() if isinstance(value, np.generic) else value
    stated = options.stated_constants.items()
    if plain := {n: str(v) for n, v in stated if isinstance(v, str | float | int | os.PathLike)}:
        yield "constants", plain
