"""What a caller may set for an export, besides the arguments of torch's."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from onnxfix._budget import OutOfTimeError
from onnxfix._errors import InputError
from onnxfix._options import DECLARED, Options, unknown

MAX_SECONDS = 600.0
# The export itself says what these would.
DERIVED: tuple[str, ...] = (
    "shapes",
    "also",
    "traced",
    "keep_static",
    "inputs",
    "expect",
    "reference",
    "verify",
)
DERIVED += ("constants",)
FOR_A_FILE = ("batch_first", "triton_config", "html")  # and not for the model that an export checks


@dataclass(frozen=True)
class Settings:
    """See `export`."""

    examples: Sequence[Any] = ()
    repair: Mapping[str, Any] = field(default_factory=dict)
    max_seconds: float = MAX_SECONDS

    def __post_init__(self) -> None:
        allowed = [name for name in DECLARED if name not in DERIVED + FOR_A_FILE]
        if not isinstance(self.repair, Mapping):
            raise InputError("repair must be a dict of the options of onnxfix.repair")
        for name in self.repair:
            if name not in allowed:
                raise InputError(f"repair: {unknown('option for an export', name, allowed)}")
        if not isinstance(self.examples, list | tuple):
            raise InputError("examples must be a list, with each example in the form of args")
        if not isinstance(self.max_seconds, int | float) or not self.max_seconds > 0:
            raise InputError("max_seconds must be a number above 0")
        Options.of(self.repair)

    @property
    def accepts_inferred(self) -> bool:
        return self.repair.get("require", "") is None

    def clock(self, show: Callable[[str], None]) -> Callable[[str], None]:
        """A function to call before each step. It shows the step, or raises `OutOfTimeError`."""
        deadline = time.monotonic() + self.max_seconds

        def begin(step: str) -> None:
            if time.monotonic() > deadline:
                raise OutOfTimeError(step)
            show(step)

        return begin
