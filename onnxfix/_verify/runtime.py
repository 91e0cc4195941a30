"""Run and check models in a child process, within the budget."""

import bisect
import contextlib
import os
import re
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from typing_extensions import Self

from onnxfix._budget import Budget, OutOfTimeError
from onnxfix._errors import InputError, RuntimeLostError
from onnxfix._verify import child
from onnxfix._verify.child import ChildDiedError, Reply, not_started

Failure = Literal["load", "run", "crash", "timeout", "memory"]
# An index is out of range; an operator is unknown; it has no kernel; the kernel rejects the type.
Cause = Literal["index", "operator", "kernel", "type"]

Session = tuple[bytes, str]  # a model, and the level of optimisation

_START_SECONDS = 120.0
_LONGEST_WAIT = 1e6  # timers overflow on far larger numbers
_EVALUATOR_SECONDS = 10.0  # it pools in Python loops, and would take minutes over a real network
_PLAIN = "ORT_DISABLE_ALL"
# Bytes of an input. The last level of optimisation pads channels to 8 or 16, so an image of three
# may take five times the memory.
_LARGE = 64 << 20
# The signals with which a model can bring the runtime down. Any other comes from outside.
_FAULTS = ("SIGSEGV", "SIGFPE", "SIGABRT", "SIGBUS", "SIGILL", "SIGTRAP")

_OUT_OF_MEMORY = re.compile(
    r"MemoryError|bad_alloc|bad allocation|Failed to allocate memory|Available memory of"
    r"|Integer overflow|[Ss]ize overflow|bad_array_new_length"
)
_NODE = re.compile(
    r"node\. Name:'(.*?)' Status Message|Node \((.*?)\) (?:Op|output arg|has input)"
    r"|node with name '(.*?)'|(?:in|of) node \((.*?)\)|Node:(\S*) Output:|node name: (.*?)\)"
    r"|In Node, \(\"(.*?)\", "
)
# The only place that knows how the runtime words its errors. Callers go by `RunError.cause`.
_CAUSES: dict[Cause, str] = {
    "index": "out of data bounds",
    "operator": "not a registered function/op",
    "kernel": "Could not find an implementation",
    "type": "not support|[Uu]nsupported|type mismatch|not implemented",
}
_NOISE = [
    r"\[ONNXRuntimeError\] : \d+ : \w+ : ",
    # file.cc:12, then a C++ signature or a bare function name
    r"\S+\.(?:cc|cpp|h|hpp):\d+ (?:[\w:<>,*& ]*?::[^(]*\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
    r"(?: const)?(?:::<lambda[^>]*>)*(?: \[with .*?\](?= ))?|[\w:]+) ",
    r"Non-zero status code returned while running \S+ node\. Name:'.*?' Status Message: ",
    r"Exception during (?:initialization|loading): ",
    r"^.{0,200}? was false\. (?=\S)",
    r"Stacktrace:.*",
]


class RunError(Exception):
    """The runtime did not load or run a model. `node` is the node that it blames, if any."""

    def __init__(self, message: str, kind: Failure = "run", node: str | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.node = node
        self.cause = next(
            (cause for cause, words in _CAUSES.items() if re.search(words, message)), None
        )

    @property
    def is_verdict(self) -> bool:
        """False where the runtime crashed or ran out of a budget, and so rejected nothing."""
        return self.kind in ("load", "run")


class Runtime:
    """ONNX Runtime on the CPU, for models whose `weight_files` lie below `weights_folder`."""

    _versions: ClassVar[tuple[int, int] | None] = None
    _descriptions: ClassVar[dict[tuple[str, ...], list[tuple[Any, ...]]]] = {}

    def __init__(
        self,
        weights_folder: Path,
        budget: Budget,
        custom_ops: Sequence[str] = (),
        weight_files: Sequence[str] = (),
    ) -> None:
        for library in custom_ops:
            if not os.path.isfile(library):
                raise InputError(f"the custom-ops library {os.fspath(library)!r} does not exist")
        self._folder = os.path.abspath(weights_folder)
        self._files = list(weight_files)
        self._libraries = [os.path.abspath(library) for library in custom_ops]
        self._budget = budget
        self._seconds = min(budget.check_seconds, _LONGEST_WAIT)
        self._loaded: Session | None = None
        self._lock = threading.RLock()
        self._closed = False
        self._child = child.take()
        self._is_set_up = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        if self._loaded is not None and self._child.alive():  # it maps weights that are to go
            with contextlib.suppress(ChildDiedError, TimeoutError, OutOfTimeError):
                self._child.ask(["unload"], self._seconds)
        child.release(self._child)

    def run(
        self, model: bytes, feeds: Sequence[Mapping[str, Any]], *, optimize: bool = False
    ) -> list[list[Any] | RunError]:
        """For each feed, the outputs in graph order or its error. Raises if loading fails."""
        results: list[list[Any] | RunError] = []
        is_large = any(getattr(a, "nbytes", 0) > _LARGE for feed in feeds for a in feed.values())
        level = _PLAIN if not optimize else "ORT_ENABLE_EXTENDED" if is_large else "ORT_ENABLE_ALL"
        with self._lock:
            self._call("load", session=(model, level))
            for feed in feeds:
                try:
                    inputs = {name: _as_input(value) for name, value in feed.items()}
                    results.append(self._call("run", "run", inputs, session=(model, level)))
                except RunError as error:
                    results.append(error)
        return results

    def unload(self) -> None:
        """Free the session's memory. The next run starts a new one, even for the same model."""
        with self._lock:
            if self._loaded is not None and self._child.alive():
                self._call("load", "unload")
            self._loaded = None

    def evaluate(self, model: bytes, feed: Mapping[str, Any]) -> list[Any]:
        """What ONNX's reference evaluator gives, if it is quick. The model holds its weights."""
        with self._lock:
            seconds = min(self._seconds, _EVALUATOR_SECONDS)
            result, message = self._ask(["evaluate", model, dict(feed)], seconds)
        if message is not None:
            raise RunError(message)
        return result

    def check(self, model: bytes) -> str | None:
        """What onnx's full checker has against `model`, a line per inference error, or None."""
        with self._lock:
            try:
                _, message = self._ask(["check", model], self._seconds)
            except RunError as error:
                return str(error).replace("ONNX Runtime", "the checker")
        return message.strip() if message else None

    def describe(self, *request: str) -> list[tuple[Any, ...]]:
        """Return the runtime's "kernels", or its "schemas" for a domain and an operator."""
        if request not in Runtime._descriptions:
            with self._lock:
                Runtime._descriptions[request] = self._call("load", *request)
        return Runtime._descriptions[request]

    def versions(self) -> tuple[int, int]:
        """The newest IR version and default-domain opset that the runtime loads."""
        if Runtime._versions is None:
            with self._lock:
                ir, opset = range(7, 71), range(13, 141)
                irs = bisect.bisect(ir, False, key=lambda v: self._refuses(v, opset[0]))
                opsets = bisect.bisect(opset, False, key=lambda v: self._refuses(ir[0], v))
                Runtime._versions = ir[0] + irs - 1, opset[0] + opsets - 1
        return Runtime._versions

    def _refuses(self, ir_version: int, opset: int) -> bool:
        import onnx

        header = f'<ir_version: {ir_version}, opset_import: ["": {opset}]>'
        model = onnx.parser.parse_model(header + " probe (float x) => (float x) {}")
        try:
            self._call("load", session=(model.SerializeToString(), _PLAIN))
        except RunError as error:
            if error.kind != "load":
                raise
            return True
        return False

    def _ask(self, request: list[Any], seconds: float, session: Session | None = None) -> Reply:
        """Return the reply to a request, made with `session` loaded.

        A child that dies has given no verdict, so a new one is asked. Only a crash that comes
        again is put down to the model.
        """
        with contextlib.suppress(ChildDiedError):
            return self._ask_once(request, seconds, session)
        try:
            return self._ask_once(request, seconds, session)
        except ChildDiedError as death:
            if death.cause.startswith("SIG") and death.cause not in _FAULTS:
                raise RuntimeLostError(
                    f"ONNX Runtime's process was killed twice {death}, so the model is not "
                    "checked; the system does that when it runs out of memory"
                ) from None
            if not self._child.ready:
                raise not_started(f"it ended {death}") from None
            raise RunError(f"ONNX Runtime crashed {_trim(str(death))}", "crash") from None

    def _ask_once(self, request: list[Any], seconds: float, session: Session | None) -> Reply:
        try:
            self._start()
            if session is not None and self._loaded != session:
                self._loaded = None
                _, message = self._child.ask(["load", *session], self._seconds)
                if message is not None:
                    return None, message
                self._loaded = session
            return self._child.ask(request, seconds) if request else (None, None)
        except TimeoutError as error:
            raise RunError(f"{error}; raise the limit with --check-seconds", "timeout") from None

    def _start(self) -> None:
        """Wait for a child that is set up, starting one if the last has gone."""
        if self._closed:
            raise ValueError("the Runtime is closed")
        if not self._child.alive():
            self._child.stop()
            self._child, self._loaded, self._is_set_up = child.Child(), None, False
        if self._is_set_up:
            return
        memory = int(min(self._budget.check_memory, 2**30) * 2**30)
        try:
            settings = self._folder, self._files, memory, self._seconds, self._libraries
            self._child.ask(["set_up", *settings], _START_SECONDS)
        except TimeoutError:
            raise not_started(f"it gave no sign within {_START_SECONDS:g} s") from None
        for library in self._libraries:
            if message := self._child.ask(["register", library], self._seconds)[1]:
                self._child.stop()
                raise InputError(
                    f"cannot load the custom-ops library {library!r}: {_trim(message)}"
                )
        self._is_set_up = True

    def _call(self, kind: Failure, *request: Any, session: Session | None = None) -> Any:
        try:
            result, message = self._ask(list(request), self._seconds, session)
        except RunError as error:
            if not _OUT_OF_MEMORY.search(str(error)):
                raise
            message = str(error)
        if message is None:
            return result
        # An error inside a subgraph names the outer nodes first.
        names = [name for groups in _NODE.findall(message) for name in groups if name]
        node = names[-1] if names else None
        if _OUT_OF_MEMORY.search(message):
            raise RunError(
                f"the model needs more than {self._budget.check_memory:g} GiB of memory; "
                "raise the limit with --check-memory",
                "memory",
                node,
            )
        raise RunError(_trim(message), kind, node)


def _trim(message: str) -> str:
    """`message` on one line, without status codes, C++ paths and signatures."""
    text = " ".join(message.split())[:20_000]
    for noise in _NOISE:
        text = re.sub(noise, "", text)
    return text.strip()[:1000]


def _as_input(value: Any) -> Any:
    """The runtime rejects NumPy scalars, and would read the bytes b"a" as the text "b'a'"."""
    if not isinstance(value, np.ndarray | np.generic):
        return value
    array = np.asarray(value)
    if array.dtype.kind not in "OSUT":
        return array
    texts = [s.decode() if isinstance(s, bytes) else str(s) for s in array.flat]
    return np.array(texts, object).reshape(array.shape)
