"""Reports on stored runs."""

import csv
import html
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt

import maxpoolbert
from maxpoolbert.comparison.folder import ComparisonFolder
from maxpoolbert.comparison.records import Predictions, Run, TaskRecord, Variant
from maxpoolbert.comparison.summary import summarise

STORED = Path(__file__).parent / "fixtures/comparison-1"
MACHINE = dict.fromkeys(("hardware", "precision", "maxpoolbert", "torch", "transformers"), "1")


def store(folder, task, right, *, seeds=(1, 2, 3), revision=1, **settings):
    """Runs that get `right` of 100 rows right."""
    record = TaskRecord(task, task.encode().hex(), "single_label_classification", 2, ["accuracy"], "validation")
    settings = {"head": "cls", "recipe": "auto"} | settings
    variant, labels = Variant(settings, {"recipe": f"{settings['recipe']}@{revision}"}), np.arange(100) % 2
    for seed in seeds:
        scores = {"eval_accuracy": right / 100, "train_samples": settings.get("train_size", 500)}
        run = Run(record, variant, seed, scores=scores, added_parameters=1, environment=MACHINE)
        folder.save(run, Predictions(np.ones(100, bool), labels, labels ^ (np.arange(100) >= right)))
    return run


def differences(folder):
    return {
        (table.title, series.name, baseline): (round(100 * difference.mean), difference.seeds)
        for table in summarise(folder, folder.runs()).tables
        for series in table.series
        for baseline, difference in series.differences.items()
    }


@pytest.fixture
def folder(tmp_path):
    with ComparisonFolder(tmp_path).changed_questions():
        return ComparisonFolder(tmp_path)


def test_a_folder_of_format_1_opens_whole(tmp_path):
    copy = shutil.copytree(STORED, tmp_path / "copy")
    result = maxpoolbert.compare(output_dir=copy, report_only=True)
    assert sorted(run.name for run in result.runs) == sorted(path.stem for path in STORED.glob("runs/*.json"))
    assert [(table.title, table.metric) for table in result.report.tables] == [
        ("reviews.csv", "Macro-F1"),
        ("STS-B", "Pearson correlation"),
        ("Mean of 2 tasks", "Mean score"),
    ]
    assert result.report.comparisons == 3
    for table, metric in zip(result.report.tables, ("macro_f1", "pearson"), strict=False):
        for series in table.series:
            assert series.measured == pytest.approx({run.seed: run.score(metric) for run in series.runs}, abs=1e-6)
    images = re.findall(r"!\[.*\]\((.*)\)", (copy / "report.md").read_text())
    assert len(images) == 3 and all((copy / image).exists() for image in images)


def test_a_newer_folder_is_refused(tmp_path):
    (tmp_path / "comparison.json").write_text('{"format_version": 2}')
    with pytest.raises(maxpoolbert.UserError, match=r"has format 2.*Upgrade"):
        maxpoolbert.compare(output_dir=tmp_path)


def test_a_baseline_has_all_else_equal_unless_one_is_named(folder):
    store(folder, "a", 50, recipe="standard")
    store(folder, "a", 60)
    store(folder, "a", 99, revision=2)
    run = store(folder, "a", 70, head="max_cls", num_pooled_layers=2, seeds=(2, 3, 4))
    assert differences(folder) == {("a", "max_cls, recipe auto@1", "cls, recipe auto@1"): (10, 2)}
    with folder.changed_questions() as questions:
        questions.baselines[run.series] = {"head": "cls", "recipe": "standard"}
    assert differences(folder) == {("a", "max_cls, recipe auto@1", "cls, recipe standard"): (20, 2)}


def test_a_mean_is_over_the_tasks_asked_for_together_and_their_shared_seeds(folder):
    for task, right, seeds in (("a", 60, (1, 2, 3)), ("b", 80, (1, 2)), ("c", 10, (1, 2, 3))):
        store(folder, task, 50)
        store(folder, task, right, head="mha", seeds=seeds)
    with folder.changed_questions() as questions:
        questions.means.append([b"a".hex(), b"b".hex()])
    assert differences(folder)["Mean of 2 tasks", "mha", "cls"] == (20, 2)


def test_names_stay_text_in_every_output(folder):
    name = "=<b>|$\\x$*[a](b)_ ```%&日本"
    for size in (20, 50):
        store(folder, name, 50, model_name_or_path=name, train_size=size)
    store(folder, name, 50, model_name_or_path="www.example.org\n\x1b")
    result = maxpoolbert.compare(output_dir=folder.path, report_only=True)
    assert "\x1b" not in result.summary

    with (folder.path / "results.csv").open(encoding="utf-8-sig") as file:
        assert {row["task"] for row in csv.DictReader(file)} == {"'" + name}
    markdown = MarkdownIt("commonmark").enable("table").render((folder.path / "report.md").read_text())
    for page in (markdown, (folder.path / "report.html").read_text()):
        assert "<b>" not in page and 'href="b"' not in page
        assert f">cls, backbone {name}, 20 rows<" in html.unescape(page)
        assert r"=\textless{}b\textgreater{}\textbar{}\$\textbackslash{}x\${*}{[}a{]}(b)\_ " in page
    plots = list(folder.path.glob("plots/*.svg"))
    assert len(plots) == 2
    assert all("|$\\x$*" in "".join(ElementTree.parse(plot).getroot().itertext()) for plot in plots)
