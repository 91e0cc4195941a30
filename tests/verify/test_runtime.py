import os
import pickle
import shlex
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import onnxfix
from onnxfix._budget import Budget
from onnxfix._errors import InputError
from onnxfix._verify.child import Child
from onnxfix._verify.runtime import RunError, Runtime
from tests.helpers import graph, needs_recent

pytestmark = pytest.mark.launches


def model(text, ir_version=10, opset=21):
    header = f'<ir_version: {ir_version}, opset_import: ["": {opset}, "ai.onnx.ml": 3]>'
    return onnx.parser.parse_model(header + text).SerializeToString()


NEGATE = model("g (float[n] x) => (float[n] y) { y = Neg(x) }")
ONE = {"x": np.ones(1, np.float32)}
FILL = model("g (int64[1] n) => (float y) { [fill] t = ConstantOfShape(n) y = ReduceSum(t) }")
COUNT = model("""g (int64 n) => (int64 y) <bool go = {1}, int64 zero = {0}> {
    y = Loop(n, go, zero) <body = b (int64 i, bool c, int64 s) => (bool d, int64 t) {
        d = Identity(c)
        t = Add(s, i)
    }>
}""")


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    with Runtime(tmp_path_factory.mktemp("weights"), Budget(check_memory=0.25)) as runtime:
        yield runtime


def test_each_feed_gets_its_outputs_or_its_error(runtime):
    baked = model("""g (float[n] x) => (float[2,2] y, float[n] z) <int64[2] s = {2, 2}> {
        ["fold/größe"] y = Reshape(x, s)
        z = Neg(x)
    }""")
    bad, (y, z) = runtime.run(baked, [{"x": np.arange(n, dtype=np.float32)} for n in (3, 4)])
    assert (y.tolist(), z.tolist()) == ([[0, 1], [2, 3]], [0, -1, -2, -3])
    assert (bad.kind, bad.node) == ("run", "fold/größe")
    assert str(bad) == (
        "The input tensor cannot be reshaped to the requested shape. "
        "Input shape:{3}, requested shape:{2,2}"
    )


def test_an_error_in_a_subgraph_names_the_inner_node(runtime):
    nested = model("""g (bool c, float[a] x, float[b] z) => (float[?] y) {
        [outer] y = If(c) <
            then_branch = t () => (float[?] u) { [inner] u = Add(x, z) },
            else_branch = e () => (float[?] v) { v = Neg(x) }>
    }""")
    feed = {"c": np.array(True), "x": np.ones(2, np.float32), "z": np.ones(3, np.float32)}
    (error,) = runtime.run(nested, [feed])
    assert error.node == "inner"
    assert str(error).startswith("Attempting to broadcast an axis")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("g (float[2] x, float[3] z) => (float[?] y) { [culprit] y = Add(x, z) }", "dimensions"),
        ("g (float[2] x) => (float[2] y) { [culprit] y = Unheard(x) }", "No Op registered"),
        ("g (bfloat16[2] x) => (bfloat16[2] y) { [culprit] y = Add(x, x) }", "implementation"),
    ],
)
def test_a_model_that_does_not_load_raises(runtime, text, words):
    with pytest.raises(RunError, match=words) as caught:
        runtime.run(model(text), [])
    assert (caught.value.kind, caught.value.node) == ("load", "culprit")
    assert "ONNXRuntimeError" not in str(caught.value)


@pytest.mark.parametrize(
    ("type_", "value"),
    [
        ("string[2,1]", np.array([["größe"], [""]], dtype=object)),
        ("string", np.array("a\nb", dtype=object)),
        ("float", np.array(np.nan, np.float32)),
        ("bool[2]", np.array([True, False])),
        ("int64[0,3]", np.zeros((0, 3), np.int64)),
        ("float16[3,2]", np.arange(6, dtype=np.float16).reshape(2, 3).T),
        ("bfloat16[2]", np.array([1.5, -3], ml_dtypes.bfloat16)),
        ("float8e5m2[2]", np.array([1.5, -3], ml_dtypes.float8_e5m2)),
    ],
)
def test_tensors_come_back_unchanged(runtime, type_, value):
    ((y,),) = runtime.run(
        model(f"g ({type_} x) => ({type_} y) {{ y = Identity(x) }}"), [{"x": value}]
    )
    np.testing.assert_array_equal(y, value, strict=True)


def test_numpy_scalars_and_byte_strings_are_accepted(runtime):
    both = model(
        "g (float x, string[1] s) => (float y, string[1] t) { y = Neg(x) t = Identity(s) }"
    )
    ((y, t),) = runtime.run(both, [{"x": np.float32(2), "s": np.array([b"a"])}])
    assert (y.tolist(), t.tolist()) == (-2, ["a"])


def test_sequences_optionals_and_maps(runtime):
    containers = model("""g (seq(float[?]) s, optional(float[1]) o, float[1,2] p)
        => (seq(float[?]) t, optional(float[1]) q, seq(map(int64, float)) m) {
        t = Identity(s)
        q = Identity(o)
        m = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 7]>(p)
    }""")
    feed = {"s": [ONE["x"], np.zeros(2, np.float32)], "o": None, "p": np.float32([[0.25, 0.75]])}
    ((t, q, m),) = runtime.run(containers, [feed])
    assert ([a.tolist() for a in t], q, m) == ([[1], [0, 0]], None, [{4: 0.25, 7: 0.75}])


def test_optimize_is_honoured(runtime):
    stale = model("g (float[n] x) => (int64[1] y) <float[1] t> { t = Neg(x) y = Shape(t) }")
    feeds = [{"x": np.ones(4, np.float32)}]
    sizes = [runtime.run(stale, feeds, optimize=on)[0][0].item() for on in (False, True, False)]
    assert sizes == [4, 1, 4]


def test_the_session_is_kept_for_the_same_model(runtime):
    draw = model("g () => (float[4] y) { y = RandomUniform<shape = [4], seed = 1.0>() }")
    first, second = (runtime.run(draw, [{}])[0][0].tolist() for _ in range(2))
    runtime.run(NEGATE, [])
    assert runtime.run(draw, [{}])[0][0].tolist() == first != second


def instead_of_the_next_reply(monkeypatch, event):
    def receive(stream):
        monkeypatch.undo()
        event()
        return pickle.load(stream)

    monkeypatch.setattr(pickle, "load", receive)


def signal_each_run(monkeypatch, number, times):
    """Send the child a signal in place of its next runs."""
    ask, left = Child.ask, [times]

    def asking(child, request, seconds):
        if request[0] == "run" and left[0]:
            left[0] -= 1
            os.kill(child._process.pid, number)
            child._process.wait()
        return ask(child, request, seconds)

    monkeypatch.setattr(Child, "ask", asking)


posix = pytest.mark.skipif(os.name != "posix", reason="needs signals")


@posix
@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM", "SIGSEGV"])
def test_a_run_whose_process_died_is_made_again(runtime, monkeypatch, name):
    signal_each_run(monkeypatch, signal.Signals[name], times=1)
    assert runtime.run(COUNT, [{"n": np.array(5)}]) == [[10]]


@posix
def test_a_crash_that_comes_again_costs_only_its_feed(runtime, monkeypatch):
    signal_each_run(monkeypatch, signal.SIGSEGV, times=2)
    crashed, (total,) = runtime.run(COUNT, [{"n": np.array(4)}, {"n": np.array(5)}])
    assert (crashed.kind, crashed.is_verdict, total) == ("crash", False, 10)


@posix
def test_a_process_that_is_killed_again_ends_the_call(monkeypatch):
    signal_each_run(monkeypatch, signal.SIGKILL, times=2)
    with pytest.raises(onnxfix.OnnxfixError, match="killed twice"):
        onnxfix.repair(graph([1, 3], "y = Relu(x)"))


@pytest.mark.parametrize("kind", ["crash", "timeout", "memory"])
@pytest.mark.parametrize("lost", [3, 7])
def test_a_run_with_no_verdict_leaves_no_model_static_and_skips_no_example(monkeypatch, kind, lost):
    def run(self, model, feeds, real=Runtime.run, **options):
        is_lost = any(len(feed.get("x", ())) == lost for feed in feeds)
        return [RunError("no answer", kind)] if is_lost else real(self, model, feeds, **options)

    monkeypatch.setattr(Runtime, "run", run)
    x = np.ones((7, 3), np.float32)
    with pytest.raises(onnxfix.RepairError, match="no answer"):
        onnxfix.repair(graph([1, 3], "y = Relu(x)"), inputs={"x": x}, expect={"y": x})


@pytest.mark.parametrize("executable", ["", None, "no-such-python", shutil.which("false")])
def test_an_interpreter_that_cannot_be_started_is_named(monkeypatch, executable):
    monkeypatch.setattr(sys, "executable", executable)
    with pytest.raises(onnxfix.OnnxfixError, match="cannot start the Python interpreter") as caught:
        onnxfix.repair(graph([1, 3], "y = Relu(x)"))
    assert not isinstance(caught.value, onnxfix.RepairError)


@posix
def test_an_interpreter_that_ignores_pythonpath_and_lists_its_library_first(tmp_path, monkeypatch):
    """Windows' embeddable Python does both, as one with `-I -S` does."""
    launcher = tmp_path / "python"
    launcher.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -I -S "$@"\n')
    launcher.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(launcher))
    with Runtime(tmp_path, Budget()) as runtime:
        assert runtime.run(NEGATE, [ONE]) == [[-1]]


def test_ctrl_c_ends_the_child_and_spoils_no_later_answer(runtime, monkeypatch):
    runtime.run(COUNT, [])
    process = runtime._child._process
    instead_of_the_next_reply(monkeypatch, lambda: signal.default_int_handler(2, None))
    with pytest.raises(KeyboardInterrupt):
        runtime.run(COUNT, [{"n": np.array(4)}])
    assert process.returncode is not None
    assert runtime.run(COUNT, [{"n": np.array(5)}]) == [[10]]


def test_an_endless_loop_times_out(tmp_path):
    with Runtime(tmp_path, Budget(check_seconds=1)) as runtime:
        endless, (total,) = runtime.run(COUNT, [{"n": np.array(2**62)}, {"n": np.array(5)}])
    assert (endless.kind, total) == ("timeout", 10)
    assert "--check-seconds" in str(endless)


@pytest.mark.parametrize("count", [2**27, 2**42, 2**62])
def test_memory_beyond_the_budget_is_refused(runtime, count):
    greedy, (total,) = runtime.run(FILL, [{"n": np.array([count])}, {"n": np.array([2**20])}])
    assert (greedy.kind, greedy.node, total) == ("memory", "fill", 0)
    assert "0.25 GiB" in str(greedy)
    assert "--check-memory" in str(greedy)


@needs_recent
def test_constant_folding_stays_within_the_budget(runtime):
    folded = model("""g () => (float y) <int64[1] n = {4000000000000}> {
        t = ConstantOfShape(n)
        y = ReduceSum(t)
    }""")
    assert runtime.run(folded, [{}], optimize=True)[0].kind == "memory"


def test_mapped_weights_do_not_count_as_memory(tmp_path):
    proto = onnx.ModelProto.FromString(model("g (int64 i) => (float[2] y) { y = Gather(w, i) }"))
    table = proto.graph.initializer.add(name="w", data_type=1, dims=[2**27, 2], data_location=1)
    table.external_data.add(key="location", value="table")
    with open(tmp_path / "table", "wb") as file:
        file.write(np.float32([3, 4]).tobytes())
        file.truncate(2**30)
    with Runtime(tmp_path, Budget(check_memory=0.01), weight_files=["table"]) as runtime:
        assert runtime.run(proto.SerializeToString(), [{"i": np.array(0)}])[0][0].tolist() == [3, 4]


def test_check_is_strict(runtime):
    assert runtime.check(NEGATE) is None
    assert "(2) vs (3)" in runtime.check(model("g (float[2] x) => (float[3] y) { y = Neg(x) }"))


def test_versions_are_the_newest_that_load(runtime):
    ir_version, opset = runtime.versions()
    text = "g (float[1] x) => (float[1] y) { y = Neg(x) }"
    assert runtime.run(model(text, ir_version, opset), [ONE])[0][0] == -1
    for newer in (model(text, ir_version + 1, opset), model(text, ir_version, opset + 1)):
        with pytest.raises(RunError) as caught:
            runtime.run(newer, [])
        assert "onnxruntime::" not in str(caught.value)


def test_a_bad_custom_ops_library_is_bad_input(tmp_path):
    library = tmp_path / "ops.so"
    with pytest.raises(InputError, match="does not exist"):
        Runtime(tmp_path, Budget(), [str(library)])
    library.write_text("not a library")
    with (
        pytest.raises(InputError, match=r"cannot load the custom-ops library .*ops\.so"),
        Runtime(tmp_path, Budget(), [str(library)]) as runtime,
    ):
        runtime.run(NEGATE, [ONE])


def test_threads_get_their_own_answers(runtime, tmp_path):
    def negate(number):
        chosen = (runtime, other)[number % 2]
        return chosen.run(NEGATE, [{"x": np.float32([number])}])[0][0].item()

    with Runtime(tmp_path, Budget()) as other, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(negate, range(20))) == [-n for n in range(20)]
    assert other._child._process.returncode is not None


@pytest.mark.skipif(sys.platform == "win32", reason="hands a descriptor to a child")
def test_a_bare_script_works_and_takes_its_child_with_it(tmp_path):
    roots = [str(Path(package.__file__).parents[1]) for package in (onnxfix, onnxruntime)]
    (tmp_path / "count.onnx").write_bytes(COUNT)
    (tmp_path / "script.py").write_text(f"""
import functools, os, subprocess, sys, threading
sys.path[:0] = {roots!r}
import numpy as np
from onnxfix._budget import Budget
from onnxfix._verify.runtime import Runtime

# The child holds our stdout open for as long as it lives.
subprocess.Popen = functools.partial(subprocess.Popen, pass_fds=[os.dup(1)])
runtime, count = Runtime(".", Budget()), open("count.onnx", "rb").read()
print(runtime.run(count, [{{"n": np.array(5)}}])[0][0], flush=True)
threading.Timer(0.1, os._exit, [0]).start()
runtime.run(count, [{{"n": np.array(2**62)}}])
""")
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=50
    )
    assert (done.stdout, done.stderr) == ("10\n", "")


def test_the_private_module_of_onnx_that_the_checker_is_loaded_from(runtime):
    """If onnx changes it, every model gets the same complaint, and the checker is in effect off."""
    assert runtime.check(NEGATE) is None
