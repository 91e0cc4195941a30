"""The report as a page, as a browser shows it."""

import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest

from tests.helpers import graph, weights

HOSTILE = '<img src="x.png"><script>document.title="run"</script>&amp;'


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        assert not {"src", "href"} & dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


def in_browser(path):
    if not (browser := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    quiet = ["no-first-run", "disable-background-networking", "disable-component-update"]
    flags = ["headless", "disable-gpu", "disable-quic", "disable-sync", "dump-dom", *quiet]
    flags += ["no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [browser, *(f"--{flag}" for flag in flags), f"--user-data-dir={Path.cwd()}/profile"]
    done = subprocess.run(
        [*command, Path(path).resolve().as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
        env=os.environ | {"TMPDIR": "/tmp"},  # its sockets need a short path
    )
    return Page(done.stdout)


def classifier():
    body = "a = Relu(x)  b = Neg(a)  c = Abs(b)  d = Exp(c)  f = Reshape(d, flat)  y = MatMul(f, w)"
    return graph([1, 3, 4], body, flat=[1, 12], w=weights(12, 2))


def test_the_page_shows_the_verdict_and_where_the_axis_stopped(command):
    assert command(classifier(), "out.onnx", "--html", "page.html", "--shape", "n,3,4").status == 0
    text = in_browser("page.html").text
    order = ["Repaired 1 fault.", "verified", "baked-reshape", "2 more nodes", "n stops here"]
    places = [text.rindex(words) if words == "verified" else text.index(words) for words in order]
    assert places[1:] == sorted(places[1:]) and "[1, 12] → [n, 12]" in text


def test_a_refusal_gets_a_page_too(command):
    assert command(classifier(), "out.onnx", "--html", "page.html", "--shape", "n,c,4").status == 1
    text = Page(Path("page.html").read_text("utf-8")).text
    assert "Refused" in text and "fixed-size" in text and "--shape x:n,3,4" in text


def test_names_from_the_model_stay_text(command):
    model = classifier()
    model.graph.node[4].name = model.graph.input[0].name = model.graph.node[0].input[0] = HOSTILE
    assert command(model, "out.onnx", "--html", "page.html").status == 0
    page = in_browser("page.html")
    assert HOSTILE in page.text and not {"img", "script"} & set(page.tags)


def test_the_page_stays_small_for_ten_thousand_nodes(command):
    pairs = (f"a{k} = Reshape(b{k}, to)  b{k + 1} = Neg(a{k})" for k in range(5000))
    body = f"b0 = Relu(x)  {' '.join(pairs)}  y = Relu(b5000)"
    model = graph([1, 4], body, "float[1,4] y", to=[1, 4])
    assert command(model, "out.onnx", "--html", "page.html", "--no-verify").status == 0
    source = Path("page.html").read_text("utf-8")
    assert len(source) < 50_000 and re.search(r"at 5000 nodes", Page(source).text)


def test_the_page_takes_the_place_of_no_other_file(command):
    for path in ("in.onnx", "out.onnx"):
        assert "would overwrite" in command(classifier(), "out.onnx", "--html", path).error
