"""Signals, threads and the ways in which a program may call the library."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
import pytest

import onnxfix
from tests.interface.models import assert_dense, dense, endless, files

pytestmark = pytest.mark.launches

# The command, which says on stdout when it has asked its child to run the model.
ANNOUNCING = """
import signal, sys
from onnxfix._cli import main
from onnxfix._verify import child

def ask(self, request, seconds, original=child.Child.ask):
    if request[0] == "run":
        print("running", flush=True)
    return original(self, request, seconds)

child.Child.ask = ask
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
sys.exit(main())
"""
NO_MAIN_GUARD = """
import os, sys
import onnxfix

print("started")
vars(os).pop("fork", None)
onnxfix.repair_file("in.onnx", "out.onnx")
print(sorted({"torch", "rich"} & sys.modules.keys()))
"""
FULL_DISK = """
import resource, signal, sys
from onnxfix._cli import main

signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
sys.exit(main())
"""
posix = pytest.mark.skipif(os.name != "posix", reason="needs process groups and resource limits")


@posix
@pytest.mark.parametrize(
    ("name", "send"), [("SIGINT", "killpg"), ("SIGTERM", "kill"), ("SIGHUP", "kill")], ids=str
)
def test_a_signal_leaves_no_child_and_no_file(name, send, scratch):
    onnx.save(endless(), "in.onnx")
    Path("out.onnx").write_text("earlier")
    before = files()
    arguments = [sys.executable, "-c", ANNOUNCING, "in.onnx", "out.onnx"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(arguments, start_new_session=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "running\n"
            assert list(scratch.iterdir())
            getattr(os, send)(process.pid, getattr(signal, name))
            assert process.communicate(timeout=100) == ("", "onnxfix: interrupted\n")
            with pytest.raises(ProcessLookupError):
                os.killpg(process.pid, 0)
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
    assert process.returncode in (130, 128 + getattr(signal, name))
    assert files() == before
    assert not list(scratch.iterdir())


@posix
def test_a_write_that_fails_halfway_leaves_the_earlier_output():
    model = dense()
    model.doc_string = "words " * 1000
    onnx.save(model, "in.onnx")
    Path("out.onnx").write_text("earlier")
    before = files()
    arguments = [sys.executable, "-B", "-c", FULL_DISK, "in.onnx", "out.onnx", "--no-verify"]
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "")
    assert len(result.stderr.splitlines()) == 1 and "out.onnx" in result.stderr
    assert files() == before


@pytest.mark.skipif(sys.platform != "linux", reason="needs bash and /dev/full")
@pytest.mark.parametrize("redirection", ["| true", "2>&-", ">&-", ">/dev/full"])
def test_text_that_cannot_be_written_changes_no_exit_status(redirection):
    onnx.save(dense(), "in.onnx")
    line = f'set -o pipefail; "$0" -m onnxfix in.onnx out.onnx {redirection}'
    result = subprocess.run(["bash", "-c", line, sys.executable], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert_dense("out.onnx")


@pytest.mark.skipif(sys.platform != "linux", reason="needs bash and /dev/full")
def test_a_report_that_is_lost_on_standard_output_is_mentioned():
    onnx.save(dense(), "in.onnx")
    line = '"$0" -m onnxfix in.onnx out.onnx -q --report - >/dev/full'
    result = subprocess.run(["bash", "-c", line, sys.executable], capture_output=True, text=True)
    assert result.returncode == 0 and "the report could not be written" in result.stderr


def test_a_script_with_no_main_guard_runs_once_silently_and_without_torch():
    onnx.save(dense(), "in.onnx")
    Path("script.py").write_text(NO_MAIN_GUARD)
    result = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "started\n[]\n", "")
    assert_dense("out.onnx")


def test_threads_share_a_model_and_get_their_own_results():
    model, sizes = dense(), (2, 3, 5, 7)
    with ThreadPoolExecutor(len(sizes)) as pool:
        results = list(pool.map(lambda n: onnxfix.repair(model, shapes={"x": {0: n}}), sizes))
    for size, fixed in zip(sizes, results, strict=True):
        assert_dense(fixed, size)
    assert model == dense()


def test_the_command_runs_in_a_thread(command):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(command, dense(), "out.onnx").result().status == 0
    assert_dense("out.onnx")


def test_the_command_puts_the_signal_handlers_back(command):
    before = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)
    assert command("absent.onnx", "--check").status == 2
    assert (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)) == before


def test_a_notebook_has_a_running_loop_and_no_real_streams(monkeypatch):
    async def cell():
        return onnxfix.repair(dense())

    with monkeypatch.context() as patch:
        for stream in ("stdin", "stdout", "stderr"):
            patch.setattr(sys, stream, None)
        fixed = asyncio.run(cell())
    assert_dense(fixed)
