"""The picture of a report, as a browser reads it."""

import html.parser
import shutil
import subprocess

import keras
import pytest
from support import Callback, normal

from keras_xla_guard import explain
from keras_xla_guard._report.findings import Finding, Source
from keras_xla_guard._report.functions import FunctionReport, LayerPlacement, Stage, Timing
from keras_xla_guard._report.report import Report

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
# A layer's name cannot hold a slash.
MARKUP = "\"'><img src=x onerror=document.title='ran'><script>&amp;"


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.texts.append(data)

    def assert_inert(self):
        assert not self.tags & {"img", "script", "link", "a", "iframe"}
        assert self.attributes <= set(
            "class title style lang charset name content http-equiv".split()
        )


@pytest.mark.skipif(CHROMIUM is None, reason="There is no chromium on PATH.")
def test_chromium_shows_markup_in_a_layers_name_as_text(tmp_path):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2), Callback(name="odd")])
    # TensorFlow refuses such a name as a scope, so the layer must have its scope first.
    model.layers[-1]._open_name_scope = lambda: keras.name_scope("odd")
    model.layers[-1].name = MARKUP
    path = explain(model, normal(2, 4), device="GPU").save_html(tmp_path / "report.html")
    flags = "--headless --no-sandbox --disable-gpu --disable-background-networking --dump-dom"
    command = [CHROMIUM, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", path.as_uri()]
    page = Page(subprocess.run(command, capture_output=True, text=True, timeout=120).stdout)
    page.assert_inert()
    assert {MARKUP, "XLA report", "XLA region 1", "Outside XLA"} <= set(page.texts)
    assert any("tf.py_function(self.scale" in text for text in page.texts)


def test_every_text_is_escaped_in_a_notebook():
    finding = Finding("no-kernel", MARKUP, MARKUP, Source(MARKUP, 1, MARKUP, MARKUP), MARKUP)
    function = FunctionReport(
        MARKUP,
        MARKUP,
        (Stage(True, 2, "x" + MARKUP, (MARKUP,), (MARKUP,)), Stage(False, 1, "", (MARKUP,), ())),
        (LayerPlacement(f"{MARKUP}/{MARKUP}\udc80", 2, 1),),
        (finding,),
        timings=(Timing(MARKUP, 0.002, True), Timing("the plain graph", 0.004, False)),
    )
    source = Report((function,))._repr_html_()
    page = Page(source.encode().decode())
    page.assert_inert()
    assert {MARKUP, f"{MARKUP} (chosen)", "2.00 ms", "4.00 ms"} <= set(page.texts)
    assert "url(" not in source and "@import" not in source


def test_a_long_model_is_set_in_rows_and_a_long_plan_is_folded():
    names = [f"conv{stage}_block{block}" for stage in (2, 3) for block in range(30)]
    stages = tuple(Stage(bool(n % 2), 1, "CPU:0", ("Sin",), ()) for n in range(50))
    function = FunctionReport("train", "CPU", stages, tuple(LayerPlacement(n, 1, 0) for n in names))
    page = Page(Report((function,))._repr_html_())
    assert {"conv2_", "conv3_", "block29", "32 more", "XLA region 25"} <= set(page.texts)


def test_a_report_with_nothing_in_it():
    assert "No guarded step" in Report(())._repr_html_()
    assert "runs without XLA" in Report((FunctionReport("predict"),))._repr_html_()
