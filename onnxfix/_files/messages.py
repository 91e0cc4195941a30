"""Put names and foreign errors into one-line messages."""

import os

_LONGEST = 300


def quote(name: str | bytes | os.PathLike[str]) -> str:
    """`name` in quotes, with line breaks and terminal escapes spelt out."""
    return _shorten(repr(os.fspath(name)))


def reason(error: BaseException) -> str:
    """The innermost cause of `error`, as one printable line."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    text = " ".join(text.split()) or type(error).__name__
    return _shorten("".join(c if c.isprintable() else ascii(c)[1:-1] for c in text))


def _shorten(text: str) -> str:
    half = _LONGEST // 2
    return text if len(text) <= _LONGEST else f"{text[:half]}...{text[-half:]}"
