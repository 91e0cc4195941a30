"""What the command prints, where it prints it, and with which exit status."""

import contextlib
import os
import shlex
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import onnxfix
from onnxfix import _render
from tests.helpers import assert_answers, graph, weights
from tests.interface.models import REFUSED, assert_dense, dense, distinct_rows, files, healthy

COMMAND = [sys.executable, "-m", "onnxfix"]
HOSTILE = "[bold red]a[/oops] :smile: {0} %s \x1b]0;title\x07\x1b[2J\r\n\x9b\u202e"
SHOWN = r"[bold red]a[/oops] :smile: {0} %s \x1b]0;title\x07\x1b[2J\r\n\x9b\u202e"


def two_faults():
    body = "[first] f = Reshape(x, flat)  [second] y = Reshape(f, pairs)"
    return graph(["batch", 3, 4], body, "float[batch,6,2] y", flat=[1, 12], pairs=[1, 6, 2])


def renamed(model, name):
    model.graph.node[0].name = name
    return model


def test_a_repair_says_in_ten_plain_lines_what_changed_and_how_it_was_checked(command):
    result = command(dense(), "out.onnx")
    assert (result.status, result.err) == (0, "")
    for words in ("flatten", "[1, 12] -> [batch, 12]", "verified", "x[batch, 3, 4]"):
        assert words in result.out
    assert len(result.out.splitlines()) <= 10
    assert "\x1b" not in result.out
    assert sorted(files()) == ["in.onnx", "out.onnx"]
    assert onnx.load("in.onnx") == dense()
    assert_dense("out.onnx")


def test_a_refusal_goes_to_stderr_even_when_quiet_and_still_has_a_report(command):
    onnx.save(distinct_rows(), "in.onnx")
    Path("out.onnx").write_text("earlier")
    before = files()
    result = command("in.onnx", "out.onnx", *REFUSED, "-q", "--report", "report.json")
    assert (result.status, result.out) == (1, "")
    assert "offset" in result.err
    after = files()
    report = onnxfix.Report.from_json(after.pop("report.json"))
    assert after == before
    assert report.outcome == "refused"
    assert [(f.code, f.node) for f in report.faults] == [("folded-constant", "offset")]
    assert result.err == f"{report}\n"


def test_the_flags_that_a_refusal_suggests_succeed(command):
    w = weights(32, 3)
    body = "f = Reshape(x, flat)  y = Gemm(f, w)"
    model = graph([1, 2, 4, 4], body, flat=[1, 32], w=w)
    refused = command(model, "out.onnx", "--shape", "x:batch,2,height,width")
    assert refused.status == 1
    flags = shlex.split(refused.err.partition("This succeeds: ")[2])
    assert flags
    assert command(model, "out.onnx", *flags).status == 0
    x = weights(5, 2, 4, 4)
    assert_answers("out.onnx", {"x": x}, [x.reshape(5, 32) @ w])


@pytest.mark.parametrize(
    ("build", "options", "status", "found"),
    [
        (healthy, (), 0, []),
        (dense, (), 0, [("fixed-batch", None)]),
        (dense, ("--shape", "x:batch,3,4"), 1, [("baked-reshape", "flatten")]),
        (two_faults, (), 1, [("baked-reshape", "first"), ("baked-reshape", "second")]),
        (distinct_rows, REFUSED, 1, [("folded-constant", "offset")]),
    ],
)
def test_check_reports_every_fault_and_writes_nothing(command, build, options, status, found):
    result = command(build(), "--check", *options, "--report", "-")
    assert result.status == status
    assert [(f["code"], f["node"]) for f in result.report["findings"]] == found
    assert "fixed" not in [f["status"] for f in result.report["findings"]]
    assert files() == {"in.onnx": build().SerializeToString()}


def test_a_report_on_stdout_moves_the_text_to_stderr(command):
    result = command(dense(), "out.onnx", "--report", "-")
    assert result.report["version"] == 1
    assert result.err == f"{onnxfix.Report.from_json(result.out)}\n"
    assert sorted(files()) == ["in.onnx", "out.onnx"]


def test_quiet_prints_nothing_on_success(command):
    result = command("-q", dense(), "--report", "report.json", "out.onnx")
    assert (result.status, result.out, result.err) == (0, "", "")
    assert onnxfix.Report.from_json(Path("report.json").read_text()).outcome == "repaired"
    assert_dense("out.onnx")


def test_verbose_lists_every_finding(command):
    brief, full = (command(two_faults(), "--check", *flag).out for flag in ((), ("-v",)))
    assert "second" not in brief and "-v" in brief
    assert "first" in full and "second" in full


def test_a_hostile_name_is_shown_as_text_and_stored_as_it_is(command):
    result = command(renamed(dense(), HOSTILE), "out.onnx", "--report", "-")
    assert SHOWN in result.err
    assert all(line.isprintable() for line in (result.out + result.err).split("\n"))
    assert result.report["findings"][0]["node"] == HOSTILE
    assert HOSTILE in [node.name for node in onnx.load("out.onnx").graph.node]


def test_a_hostile_name_is_text_in_errors_too(command):
    model = dense()
    model.graph.node[0].input[0] = HOSTILE
    assert command(model, "--check").error[:-1].isprintable()
    assert command(f"{HOSTILE}.onnx", "--check").error[:-1].isprintable()
    with pytest.raises(onnxfix.RepairError) as caught:
        onnxfix.repair(renamed(distinct_rows(), HOSTILE), shapes={"x": {0: "batch"}})
    assert SHOWN in str(caught.value)


def test_a_terminal_gets_progress_and_colour_but_no_escape_from_the_file():
    leader, follower = pytest.importorskip("pty").openpty()
    onnx.save(renamed(dense(), HOSTILE), "in.onnx")
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), follower)
    environment = os.environ | {"TERM": "xterm", "PYTHONIOENCODING": "utf-8"}
    screen = b""
    with subprocess.Popen([*COMMAND, "in.onnx", "out.onnx"], env=environment, **streams) as process:
        os.close(follower)
        with open(leader, "rb", 0) as terminal, contextlib.suppress(OSError):
            while chunk := terminal.read(4096):
                screen += chunk
    assert process.returncode == 0
    assert b"\x1b[2K" in screen  # the line of progress is erased
    assert b"\x1b[32m  fixed" in screen
    assert SHOWN.encode() in screen
    assert b"\x1b]0;" not in screen and b"\x1b[2J" not in screen


def test_a_pipe_that_takes_only_ascii_gets_plain_text():
    onnx.save(renamed(dense("batch"), "größe"), "in.onnx")
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    result = subprocess.run([*COMMAND, "in.onnx", "--check"], env=environment, capture_output=True)
    assert (result.returncode, result.stderr) == (1, b"")
    assert rb"gr\xf6\xdfe" in result.stdout
    assert b"\x1b" not in result.stdout


def test_a_reader_that_has_gone_causes_no_traceback():
    onnx.save(dense(), "in.onnx")
    reader, writer = os.pipe()
    os.close(reader)
    arguments = [*COMMAND, "in.onnx", "out.onnx", "--report", "-", "-q"]
    with open(writer, "wb") as closed:
        result = subprocess.run(arguments, stdout=closed, stderr=subprocess.PIPE, text=True)
    assert "BrokenPipeError" not in result.stderr
    assert_dense("out.onnx")


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("--help", 0, "--shape NAME:D0,D1,..."),
        ("--version", 0, f"onnxfix {onnxfix.__version__}"),
        ("", 2, "--help"),
        ("in.onnx", 2, "IN and OUT"),
        ("in.onnx out.onnx --shape x:1,,3", 2, "not a dim"),
    ],
)
def test_help_version_and_usage_errors_import_nothing_heavy(arguments, status, words):
    traced = [sys.executable, "-X", "importtime", *COMMAND[1:], *arguments.split()]
    result = subprocess.run(traced, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == status
    assert words in (result.stderr if status else result.stdout)
    assert "onnxfix._cli" in imported
    assert not imported & {"numpy", "onnx", "onnx_ir", "onnxruntime", "onnxscript", "rich", "torch"}


@pytest.mark.parametrize("name", ["the mean's $(touch pwned)", "-x; `id`", "two\nlines", 'a"b|c'])
def test_a_suspect_is_printed_with_flags_that_can_be_pasted(command, name):
    body = "s = ReduceSum<keepdims=0>(x, one)  y = Div(s, n)"
    model = graph(["batch", "seq", 6], body, "float[batch,6] y", one=[1], n=12.0)
    model.graph.node[1].name = name
    asked = command(model, "--check", "-q")
    advice = asked.out.partition("choose with ")[2].splitlines()[0]
    assert asked.status == 1 and command(model, "out.onnx", "-q").status == 1
    for flag in advice.split(" or "):
        assert command(model, "out.onnx", *shlex.split(flag)).status == 0


def test_words_for_cmd_exe_keep_their_operators_inside_quotes():
    quoted = {"x:1,3": "x:1,3", "a&b|c": '"a&b|c"', '"hi"&calc': '"""hi""&calc"', "a\\": '"a\\\\"'}
    assert {word: _render._for_cmd(word) for word in quoted} == quoted
