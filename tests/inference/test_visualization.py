import json
import pickle
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from bertjax.core.errors import ConfigError, DataError
from bertjax.inference.visualization import AttentionWeights, Curves, Entities, FilledMasks

MARKUP = "<script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\"></style> $\\x$ &amp;"
WEIGHTS = np.random.default_rng(0).dirichlet(np.ones(4), (2, 3, 4)).astype(np.float32)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def make_entity(text, start, end, label="PER"):
    return {"label": label, "text": text[start:end], "start": start, "end": end, "score": 0.9}


def make_visualizations(text):
    return {
        "attention": AttentionWeights(WEIGHTS, ["[CLS]", text, "b", "[SEP]"]),
        "masks": FilledMasks(f"{text} [MASK].", [[(text, 0.6), ("b", 0.1)]]),
        "entities": Entities(f"Ada {text}", [make_entity("Ada", 0, 3, label=text)]),
    }


@pytest.mark.parametrize("name", make_visualizations(""))
def test_markup_is_escaped(name):
    page = Page(make_visualizations(MARKUP)[name]._repr_html_())
    assert MARKUP in page.text
    assert not {"script", "img"} & set(page.tags)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.text(st.sampled_from("ab <>&$\"'\n😀"), max_size=20), st.lists(st.integers(0, 20), max_size=8))
def test_full_text_is_rendered_when_entities_overlap(text, ends):
    entities = [make_entity(text, *sorted(pair), label="#") for pair in zip(ends[::2], ends[1::2], strict=False)]
    assert Page(Entities(text, entities)._repr_html_()).text.replace(" #", "") == text


def test_results_behave_as_lists_and_arrays():
    attention, masks, entities = pickle.loads(pickle.dumps(make_visualizations("a"))).values()
    assert (masks, masks.text) == ([[("a", 0.6), ("b", 0.1)]], "a [MASK].")
    assert json.loads(json.dumps(entities)) == [make_entity("Ada", 0, 3, "a")]
    np.testing.assert_array_equal(attention, WEIGHTS)
    assert {type(array) for array in (attention[0], attention.mean(1), attention * 2)} == {np.ndarray}
    assert attention.sum() == pytest.approx(24)
    assert attention.reshape(-1)._repr_html_() is None


def test_selected_head_preserves_its_indices():
    attention = make_visualizations("a")["attention"]
    np.testing.assert_array_equal(attention.head(-1, 2)[0, 0], WEIGHTS[1, 2])
    assert "Layer 1, head 2" in attention.head(-1, 2)._repr_html_()
    with pytest.raises(ConfigError, match="no layer 2"):
        attention.layer(2)


def test_html_size_is_bounded_for_long_text():
    weights = np.random.default_rng(0).random((6, 6, 512, 512), np.float32)
    assert len(AttentionWeights(weights, ["a"] * 512)._repr_html_()) < 4_000_000


@pytest.mark.parametrize("name", make_visualizations(""))
def test_visualization_saves_with_unprintable_text(tmp_path, name):
    visualization = make_visualizations("$\\x$ \x00\ud83d")[name]
    assert np.ptp(Image.open(visualization.save(tmp_path / "new" / "x.PNG")).convert("L")) > 200
    assert visualization.save(tmp_path / "x.html").read_text("utf-8").startswith("<!doctype html>")
    with pytest.raises(ConfigError, match=r"\.png"):
        visualization.save(tmp_path / "x.doc")


def test_curves_have_one_panel_per_loss_and_metric(tmp_path):
    from matplotlib.figure import Figure

    with pytest.raises(DataError, match="not a run"):
        Curves(tmp_path)
    eval_metrics = {"held_out_mlm_loss": 3.5, "held_out_mlm_floor": 5.0, "held_out_mlm_accuracy": 0.3}
    rows = [{"step": 1, "loss": 6.0, "mlm_loss": 6.0}, {"step": 2, "loss": 4.0, "mlm_loss": 4.0} | eval_metrics]
    (tmp_path / "config.json").write_text('{"bertjax_run": 1}')
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    curves, figure = Curves(tmp_path), Figure()
    curves._draw_figure(figure)
    plotted_values = {axes.get_title(): [list(line.get_ydata()) for line in axes.lines] for axes in figure.axes}
    assert plotted_values == {"mlm loss": [[6, 4], [3.5], [5, 5]], "mlm accuracy": [[0.3]]}
    assert curves == rows


def test_importing_visualization_loads_no_plotting_library():
    check = "import sys, bertjax.inference.visualization; print({'matplotlib', 'PIL', 'jax'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", check], text=True).strip() == "set()"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_browser_executes_no_injected_script_and_click_selects_head(tmp_path):
    # The test's own script clicks the last head, and records what the page then shows.
    script = """<script>
const style = (part, after) => getComputedStyle(document.querySelector(part), after);
const before = style(".map").backgroundImage, label = [...document.querySelectorAll("label")].pop();
label.click();
const now = style(".map").backgroundImage, same = now == getComputedStyle(label).backgroundImage && now != before;
onload = () => document.body.textContent = [document.title, same, style(".title", ":after").content].join("|");
</script>"""
    page = tmp_path / "page.html"
    page.write_text(
        "<title>calm</title>"
        + "".join(visualization._repr_html_() for visualization in make_visualizations(MARKUP).values())
        + script
    )
    flags = ["--headless", "--no-sandbox", "--disable-background-networking", f"--user-data-dir={tmp_path / 'profile'}"]
    dom = subprocess.check_output(["chromium", *flags, "--dump-dom", page.as_uri()], text=True, timeout=120)
    assert 'calm|true|"Layer 1, head 2"' in dom
