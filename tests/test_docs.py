"""The code in the README and the docs, in a folder where the models that they name are tiny ones."""

import re
import shlex
import shutil
from functools import partial

import openpyxl
import pytest
from processes import ROOT, flags

import maxpoolbert
from maxpoolbert.cli import main

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Launchers, pushes and the block without maxpoolbert have tests of their own.
_COMMAND = re.compile(r"^(?:(?:accelerate|python|torchrun) .*run_glue\.py|maxpoolbert(?! push)) (.*)$", re.MULTILINE)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


SHELL = "\n".join(block.replace("\\\n", "") for page in PAGES for block in blocks(page, "sh"))
COMMANDS = sorted({shlex.join(shlex.split(line, comments=True)) for line in _COMMAND.findall(SHELL)})


@pytest.fixture(scope="module")
def prepared(backbone, reviews, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reader")
    for name in ("sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased"):
        shutil.copytree(backbone, folder / name)
    shutil.copy(reviews, folder / "tickets.csv")
    for name, use_lora in [("model", False), ("lora", True)]:
        maxpoolbert.train(
            reviews, model_name_or_path=backbone, output_dir=folder / name, use_lora=use_lora, max_steps=1
        )
    shutil.copytree(folder / "model", folder / "someone/that-model")
    inbox = openpyxl.Workbook()
    for text in ("text", "a good film", "a dull film"):
        inbox.active.append([text])
    inbox.save(folder / "inbox.xlsx")
    return folder


@pytest.fixture
def here(prepared, tmp_path, monkeypatch):
    shutil.copytree(prepared, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("command", COMMANDS)
def test_a_documented_command_runs(command, here, glue_dir):
    command = re.sub(r"--(tasks|heads|seeds) .*?(?=--)", "", command)
    words = shlex.split(f"train {command}" if command.startswith("--") else command)
    if "--output_dir" in words:  # Later flags win.
        shutil.rmtree(words[words.index("--output_dir") + 1], ignore_errors=True)
        words += flags(max_steps=1) + (flags(data_dir=glue_dir) if "--task_name" in words else [])
        small_grid = flags(tasks="tickets.csv", heads="cls", seeds=1, workers=0)
        words += flags(push_to_hub=False) if words[0] == "train" else small_grid
    before = set(here.iterdir())
    assert main(words) == 0
    assert set(here.iterdir()) > before or words[0] == "refresh"


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_a_pages_python_runs(page, here, monkeypatch):
    short = partial(maxpoolbert.train, max_steps=1, overwrite_output_dir=True)
    monkeypatch.setitem(vars(maxpoolbert), "train", short)
    monkeypatch.setitem(vars(maxpoolbert), "compare", partial(maxpoolbert.compare, max_steps=1, workers=0))
    for block in blocks(page, "python"):
        names = {}
        if "onnxruntime" not in block:
            exec(block, names)
            assert names.keys() > {"__builtins__"}


def test_links_lead_somewhere():
    for page in [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"]:
        for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name}: {target}"
            assert not heading or f"# {heading.replace('-', ' ')}\n" in path.read_text().lower().replace("-", " ")
