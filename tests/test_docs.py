"""The code in the README, the manual, the example and the notebooks runs."""

import re
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.filterwarnings("error:.*Monitor. ")
@pytest.mark.parametrize("page", [*filter(code_of, PAGES)], ids=lambda page: page.name)
def test_code_of_a_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    for block in code_of(page):
        exec(compile(block, str(page), "exec"), names)
    assert "ln" in names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_of_a_page(page):
    for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / link).exists(), link


def test_the_architecture_names_files_that_exist():
    names = re.findall(r"`(\w+/[\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text("utf-8"))
    folders = ROOT, ROOT / "labelnoise_torch"
    assert names and not [n for n in names if not any((f / n).exists() for f in folders)]


@pytest.mark.filterwarnings("error:.*Monitor. ")
def test_language_model_example(tmp_path, monkeypatch, capsys):
    transformers, _ = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=27, **sizes)).save_pretrained(
        tmp_path
    )
    letters = {letter: place for place, letter in enumerate("abcdefghijklmnopqrstuvwxyz")}
    transformers.GPT2Tokenizer(vocab=letters, merges=[]).save_pretrained(tmp_path)
    monkeypatch.chdir(tmp_path)
    Path("text").write_text("".join(letters) * 8, "utf-8")
    options = ["--model", str(tmp_path), "--text", "text", "--steps", "3"]
    monkeypatch.setattr(sys, "argv", ["example", *options])
    runpy.run_path(str(ROOT / "docs/examples/finetune_language_model.py"), run_name="__main__")
    assert "curvature/trace:" in capsys.readouterr().out


@pytest.mark.long
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path, tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, 4)
    nbclient.NotebookClient(notebook, timeout=600).execute(cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
