"""The child process in which ONNX Runtime and the checker may crash, hang or run out of memory.

Each request is `[method, *arguments]`; each reply is `[result, None]` or `[None, message]`. Both
are pickles. The file runs as a script, and imports nothing of onnxfix.
"""

import contextlib
import ctypes
import faulthandler
import functools
import importlib.machinery
import importlib.util
import math
import os
import pickle
import queue
import re
import signal
import sys
import threading
import time
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnxruntime as ort

_FATAL_ONLY = 4
_MEBIBYTE = 1 << 20
# In protobuf's encoding: the key "location", the length of its value, and that value's first byte.
_LOCATION = re.compile(rb"(\n\x08location\x12[\x80-\xff]?[\x01-\x7f]).", re.DOTALL)
# Element types that `InferenceSession.run` cannot turn into arrays.
_NOT_IN_NUMPY = ("(bfloat16)", "(float8")


class Worker:
    def __init__(self) -> None:
        self.seconds = 60.0
        self._folder = ""
        self._libraries: list[str] = []
        self._session: Any = None
        ort.set_default_logger_severity(_FATAL_ONLY)
        ort.disable_telemetry_events()

    def set_up(
        self, folder: str, files: list[str], memory: int, seconds: float, libraries: list[str]
    ) -> None:
        """Serve the models whose weights lie in these files, until this is called again."""
        if not self._folder:
            _limit_tensors(memory)
        self._folder, self.seconds, self._libraries = folder, seconds, libraries
        _limit_allocations(memory, [Path(folder, file) for file in files])

    def register(self, library: str) -> None:
        ort.SessionOptions().register_custom_ops_library(library)

    def unload(self) -> None:
        self._session = None

    def load(self, model: bytes, level: str) -> None:
        self.unload()
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
        # Buffer reuse trusts annotations, which may be stale in a model that needs repair.
        options.enable_mem_reuse = level != "ORT_DISABLE_ALL"
        options.enable_mem_pattern = False
        for key, value in {
            "session.model_external_initializers_file_folder_path": os.fsencode(self._folder),
            "session.disable_prepacking": "1",
            "session.intra_op.allow_spinning": "0",
            "session.inter_op.allow_spinning": "0",
            "session.use_env_allocators": "1",
            "session.load_model_format": "ONNX",
        }.items():
            options.add_session_config_entry(key, value)
        for library in self._libraries:
            options.register_custom_ops_library(library)
        ort.set_seed(0)
        self._session = ort.InferenceSession(
            model, options, providers=["CPUExecutionProvider"], enable_fallback=False
        )

    def run(self, feed: dict[str, Any]) -> list[Any]:
        options = ort.RunOptions()
        options.log_severity_level = _FATAL_ONLY
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        types = [output.type for output in self._session.get_outputs()]
        if any(kind in type_ for type_ in types for kind in _NOT_IN_NUMPY):
            values = {name: _to_ort(array) for name, array in feed.items()}
            return [_from_ort(v) for v in self._session.run_with_ort_values(None, values, options)]
        feed = {name: _to_ort(v) if _is_extended(v) else v for name, v in feed.items()}
        return self._session.run(None, feed, options)

    def evaluate(self, model: bytes, feed: dict[str, Any]) -> Any:
        import onnx
        from onnx.reference import ReferenceEvaluator

        return ReferenceEvaluator(onnx.load_from_string(model)).run(None, feed)

    def kernels(self) -> list[tuple[Any, ...]]:
        """Return none in a build for a GPU, which would load its libraries to list them."""
        if set(ort.get_available_providers()) - {"CPUExecutionProvider", "AzureExecutionProvider"}:
            return []
        found = ort.capi.onnxruntime_pybind11_state.get_all_opkernel_def()
        own = (k for k in found if k.provider == "CPUExecutionProvider")
        return [(k.domain, k.op_name, k.version_range, k.type_constraints) for k in own]

    def schemas(self, domain: str, op_type: str) -> list[tuple[Any, ...]]:
        """Return each version of an operator that the runtime defines, as plain data."""

        def plain(parameters: Any) -> list[tuple[Any, ...]]:
            return [
                (p.name, p.typeStr if p.isHomogeneous else None, p.types, p.option.name == "Single")
                for p in parameters
            ]

        return [
            (
                s.since_version,
                plain(s.inputs),
                plain(s.outputs),
                range(s.min_input, s.max_input + 1),
                range(s.min_output, s.max_output + 1),
                {name: (int(a.type), a.required) for name, a in s.attributes.items()},
            )
            for s in _all_schemas()
            if (s.domain, s.name) == (domain, op_type) and not s.deprecated
        ]

    def check(self, model: bytes) -> None:
        # The checker looks for no file whose location starts with "#". It reads no weights anyway.
        model = _LOCATION.sub(rb"\1#", model)
        _onnx_extension().checker.check_model(model, True)


@functools.cache
def _all_schemas() -> Any:
    return ort.capi.onnxruntime_pybind11_state.get_all_operator_schema()


@functools.cache
def _onnx_extension() -> Any:
    """onnx's compiled part alone: it loads in 5 ms, where `import onnx` takes 1.2 s."""
    name, package = "onnx.onnx_cpp2py_export", importlib.util.find_spec("onnx")
    folders = package.submodule_search_locations if package else None
    spec = importlib.machinery.PathFinder.find_spec(name, folders)
    if name not in sys.modules and spec is not None and spec.loader is not None:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        sys.modules[name] = module
    return importlib.import_module(name)


def _is_extended(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.type.__module__ != "numpy"


def _to_ort(array: np.ndarray) -> Any:
    if not _is_extended(array):
        return ort.OrtValue.ortvalue_from_numpy(array)
    import onnx_ir

    element = int(onnx_ir.DataType.from_numpy(array.dtype))
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, element)


def _from_ort(value: Any) -> np.ndarray:
    if not any(kind in value.data_type() for kind in _NOT_IN_NUMPY):
        return value.numpy()
    import onnx_ir

    dtype = onnx_ir.DataType(value.element_type()).numpy()
    data = ctypes.string_at(value.data_ptr(), math.prod(value.shape()) * dtype.itemsize)
    return np.frombuffer(data, dtype).reshape(value.shape())


def _limit_tensors(limit: int) -> None:
    cpu = ort.OrtMemoryInfo(
        "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    )
    grow_as_needed = 1
    arena = ort.OrtArenaCfg({"max_mem": limit, "arena_extend_strategy": grow_as_needed})
    ort.create_and_register_allocator(cpu, arena)


def _limit_allocations(limit: int, files: list[Path]) -> None:
    """On Linux, cap what the runtime allocates besides its tensors too."""
    if sys.platform == "linux":
        import resource

        with contextlib.suppress(OSError, ValueError):  # a stricter limit is already in force
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
            # The runtime maps weights as private and writable, so the kernel counts them.
            weights = sum(file.stat().st_size for file in files)
            stacks_and_code = (256 + 8 * (os.cpu_count() or 1)) * _MEBIBYTE
            total = used + 2 * weights + stacks_and_code + limit
            hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
            resource.setrlimit(resource.RLIMIT_DATA, (total, hard))


def _listen(stream: IO[bytes], requests: queue.SimpleQueue[Any]) -> None:
    """Read in a thread, so that the parent's end is noticed in the middle of a run."""
    try:
        while True:
            requests.put(pickle.load(stream))
    except MemoryError:
        print("MemoryError", file=sys.stderr, flush=True)
    finally:
        os._exit(1)


def _follow(parent: int) -> None:
    """A fork of the parent inherits the pipe, and would keep it open."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def main() -> None:
    # The parent decides what Ctrl-C means, but Windows wakes it only when the pipe closes.
    signal.signal(signal.SIGINT, signal.SIG_DFL if sys.platform == "win32" else signal.SIG_IGN)
    sys.stdout.flush()
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # native code may print
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(incoming, requests), daemon=True).start()
    threading.Thread(target=_follow, args=(os.getppid(),), daemon=True).start()
    outgoing.write(b"\n" + sys.argv[1].encode())  # the greeting
    outgoing.flush()
    worker = Worker()
    while True:
        request = requests.get()
        # Native code that holds the GIL stops both threads above; this timer needs no GIL.
        faulthandler.dump_traceback_later(worker.seconds + 60, exit=True)
        _send(outgoing, _answer(worker, *request))
        faulthandler.cancel_dump_traceback_later()
        del request


def _answer(worker: Worker, method: str, *arguments: Any) -> list[Any]:
    try:
        return [getattr(worker, method)(*arguments), None]
    except MemoryError:
        return [None, "MemoryError"]
    except Exception as error:  # the runtime's exceptions share no base class
        return [None, str(error) or type(error).__name__]


def _send(stream: IO[bytes], reply: list[Any]) -> None:
    pickle.dump(reply, stream, pickle.HIGHEST_PROTOCOL)
    stream.flush()


if __name__ == "__main__":
    main()
