"""Installs as strangers make them, in new environments away from the checkout. `make matrix` runs this file.

It installs the last commit. uv downloads any Python named here that is not on the PATH.
"""

import csv
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import stored
import torch
from processes import ROOT, flags
from torch.testing import assert_close

UV = [sys.executable, "-m", "uv"]
# Python 3.10 is the oldest that transformers 5.0 supports.
DOWNLOADERS = [("3.10", "transformers==5.0.0"), ("3.14", "transformers==5.0.0"), ("3.15", "transformers")]
LOAD = """
import importlib.util, json, sys
from transformers import AutoModelForSequenceClassification, AutoTokenizer
assert not importlib.util.find_spec("maxpoolbert") and not importlib.util.find_spec("modeling_maxpoolbert")
texts, *folders = sys.argv[1:]
for folder in folders:
    model = AutoModelForSequenceClassification.from_pretrained(folder, trust_remote_code=True)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    print(model(**tokenizer(json.loads(texts), padding=True, return_tensors="pt")).logits.tolist())
"""


def run(*command, cwd, fails=False):
    """Returns the standard output, or for a command that `fails`, its one error line."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["HF_HOME"] = str(cwd / "hub")
    finished = subprocess.run([*map(str, command)], cwd=cwd, env=environment, capture_output=True, text=True)
    assert finished.returncode == int(fails), finished.stderr[-4000:]
    assert "Traceback" not in finished.stderr, finished.stderr[-4000:]
    return finished.stderr.splitlines()[-1] if fails else finished.stdout


@pytest.fixture
def place():
    """Unlike `tmp_path` it goes at once, with the gigabytes in it."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def install(place, python, *requirements):
    """Returns the environment's folder of programs, and prints the versions in it."""
    programs = place / "environment/bin"
    run(*UV, "venv", "--allow-existing", "--python", python, programs.parent, cwd=place)
    run(*UV, "pip", "install", "--python", programs / "python", *requirements, cwd=place)
    packages = json.loads(run(*UV, "pip", "list", "--format", "json", "--python", programs / "python", cwd=place))
    shown = ("torch", "transformers", "onnxruntime", "submitit")
    versions = [f"{package['name']} {package['version']}" for package in packages if package["name"] in shown]
    print("", ", ".join([run(programs / "python", "--version", cwd=place).strip(), *versions]), sep="\n")
    return programs


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    run("git", "clone", ROOT, "clone", cwd=folder)
    run(*UV, "build", "--python", sys.executable, "--out-dir", folder, "clone", cwd=folder)  # By way of the sdist.
    [wheel] = folder.glob("*.whl")
    return {"wheel": wheel.as_uri(), "git": f"git+{(folder / 'clone').as_uri()}"}


@pytest.mark.parametrize(("python", "source"), [(p, s) for p in ("3.14", "3.15") for s in ("wheel", "git")])
def test_an_install_runs(python, source, sources, place, backbone, reviews):
    command = install(place, python, f"maxpoolbert @ {sources[source]}") / "maxpoolbert"
    training = flags(model_name_or_path=backbone, max_steps=2)

    run(command, "train", *training, *flags(train_file=reviews, output_dir="model"), cwd=place)
    assert (place / "model/report.html").exists()
    rows = list(csv.DictReader(run(command, "predict", "model", reviews, cwd=place).splitlines()))
    assert len(rows) == 120
    assert {row["prediction"] for row in rows} <= {"negative", "positive"}
    grid = ["--tasks", reviews, "--heads", "cls", "max_seq_mha", "--seeds", 1, 2]
    run(command, "compare", *grid, *training, "--output_dir", "comparison", cwd=place)
    assert all((place / "comparison" / name).exists() for name in ("results.csv", "report.md", "report.html"))
    if source == "git":  # It has the wheel's extras.
        return

    refusal = run(command, "export", "model", "--output", "served", cwd=place, fails=True)
    assert refusal.startswith("error: ")
    assert "onnxruntime" in refusal
    assert "[export]" in refusal if python == "3.14" else "no build for" in refusal
    on_a_cluster = flags(cluster="local", output_dir="jobs")
    assert "[cluster]" in run(command, "compare", *grid, *training, *on_a_cluster, cwd=place, fails=True)

    install(place, python, f"maxpoolbert[cluster,export] @ {sources[source]}")
    if python == "3.14":
        assert "prediction" in run(command, "predict", stored.EXPORT, reviews, cwd=place)
    else:
        assert "no build for" in run(command, "predict", stored.EXPORT, reviews, cwd=place, fails=True)


def test_onnxruntime_still_has_no_build_for_the_latest_python(place):
    """When this fails, drop the marker in setup.cfg, and move .python-version on."""
    (place / "wanted.txt").write_text("onnxruntime")
    command = [*UV, "pip", "compile", "--python", "3.15", "wanted.txt"]
    assert "no wheels" in subprocess.run(command, cwd=place, capture_output=True, text=True).stderr


@pytest.mark.parametrize(("python", "transformers"), DOWNLOADERS)
def test_a_downloader_gets_the_same_logits(python, transformers, place):
    from maxpoolbert import MaxPoolBertForSequenceClassification

    # The same weights twice: with the code that they were released with, and with today's.
    today = shutil.copytree(stored.CHECKPOINT, place / "today", ignore=shutil.ignore_patterns("*.py"))
    MaxPoolBertForSequenceClassification.from_pretrained(stored.CHECKPOINT).save_pretrained(today)
    programs = install(place, python, "torch", transformers)
    printed = run(programs / "python", "-c", LOAD, json.dumps(stored.TEXTS), stored.CHECKPOINT, today, cwd=place)
    logits = torch.tensor([json.loads(line) for line in printed.splitlines()[-2:]])
    assert_close(logits, torch.tensor([stored.LOGITS] * 2), atol=1e-6, rtol=0)
