"""Keep what torch prints about a failed attempt out of the terminal."""

from __future__ import annotations

import contextlib
import io
import logging
import sys
from collections.abc import Iterator

logger = logging.getLogger("onnxfix")


@contextlib.contextmanager
def held_back(shown: bool) -> Iterator[None]:
    """Collect the block's output. It is logged, and printed if `shown` and the block succeeds."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: logger.debug("torch printed: %s%s", out.getvalue(), err.getvalue()))
        for handler in _terminal_handlers():
            stack.callback(handler.setStream, handler.setStream(err))
        stack.enter_context(contextlib.redirect_stdout(out))
        stack.enter_context(contextlib.redirect_stderr(err))
        yield
    if shown:
        sys.stdout.write(out.getvalue())
        sys.stderr.write(err.getvalue())


def _terminal_handlers() -> set[logging.StreamHandler]:
    """torch's loggers hold on to the stream that was standard error when it was imported."""
    loggers = [x for n, x in logging.root.manager.loggerDict.items() if n.startswith("torch")]
    handlers = (handler for one in loggers for handler in getattr(one, "handlers", ()))
    return {handler for handler in handlers if type(handler) is logging.StreamHandler}
