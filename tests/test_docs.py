import re
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parent.parent


def read_code(page, language):
    """Return the code of the fenced blocks in `page` whose language matches the pattern `language`."""
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))


def find_pages(language):
    return [page for page in sorted(ROOT.glob("docs/*.md")) if read_code(page, language)]


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text("utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def run_page(page, language="python"):
    source = read_code(page, language)
    assert source
    exec(compile(source, page.name, "exec"), {"__name__": __name__})
    return source


@pytest.mark.parametrize("page", find_pages("python"), ids=lambda page: page.name)
def test_page_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page)


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("page", find_pages("py"), ids=lambda page: page.name)
def test_page_code_runs_with_slow_blocks(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page, "(?:python|py)")


@pytest.mark.hub
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the README shows float32 outputs")
def test_readme_code_prints_documented_output(capsys):
    source = run_page(ROOT / "README.md")
    expected = re.findall(r"^print\(.*\)\n# (.*)$", source, re.M)
    assert capsys.readouterr().out.splitlines() == expected != []


def test_relative_links_resolve():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("checkpoints/*/README.md")):
        for path, anchor in re.findall(r'(?:\]\(|src=")(?!https?:)([^)#"]*)#?([^)"]*)', page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            assert not anchor or anchor in list_anchors(target), f"{page.name}: {path}#{anchor}"


@pytest.mark.parametrize("model", ["mini", pytest.param("gpt2", marks=[pytest.mark.hub, pytest.mark.slow])])
def test_notebook_runs(model, tmp_path):
    if model == "gpt2":
        pytest.importorskip("onnxruntime")  # The default judge of a Hub model.
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.reads((ROOT / "docs/tour.ipynb").read_text("utf-8").replace("gpt2", model), 4)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    mime_types = {
        mime_type
        for cell in notebook.cells
        for output in cell.get("outputs", [])
        for mime_type in output.get("data", {})
    }
    assert mime_types >= {"text/html", "image/png", "application/vnd.jupyter.widget-view+json"}


def test_explore_redraws_on_slider_change(tang):
    pytest.importorskip("ipywidgets")
    import rage

    *sliders, image = rage.explore(tang, "白日").children
    images = {bytes(image.value)}
    for slider, value in zip(sliders, (0.5, 2, 0.1), strict=True):
        slider.value = value
        images.add(bytes(image.value))
    assert len(images) == 4
