"""Comparisons from end to end, on the tiny backbone."""

import json
import multiprocessing
import shutil
import signal
import threading
import time
from collections import defaultdict
from contextlib import suppress
from functools import partial

import numpy as np
import psutil
import pytest
import toy_data
from processes import flags

import maxpoolbert
from maxpoolbert.cli import main
from maxpoolbert.comparison import run as comparing
from maxpoolbert.comparison.cluster import cluster_workers
from maxpoolbert.comparison.folder import ComparisonFolder
from maxpoolbert.comparison.workers import Subprocess, ThisProcess, WorkerDied
from maxpoolbert.tables import open_table
from maxpoolbert.training.trainer import Collator


@pytest.fixture(scope="module")
def grid(backbone, reviews):
    training = {"model_name_or_path": backbone, "recipe": "standard", "max_steps": 2, "bf16": False}
    return {"tasks": reviews, "heads": "mha", "seeds": 2, "eval_strategy": "no", "workers": 0, **training}


@pytest.fixture(scope="module")
def unbroken(grid, tmp_path_factory):
    return maxpoolbert.compare(**grid, output_dir=tmp_path_factory.mktemp("unbroken"))


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken.output_dir, tmp_path / "copy", ignore=shutil.ignore_patterns("work"))


def scores(result):
    return {run.name: run.scores for run in result.runs}


def forget(folder, run):
    for file in folder.glob(f"runs/{run.name}.*"):
        file.unlink()


def test_a_cell_gives_the_scores_of_train(unbroken, train, reviews):
    [run] = [run for run in unbroken.runs if run.seed == 2 and run.variant.settings["head"] == "mha"]
    trained = train(reviews, head="mha", seed=2, recipe="standard", max_steps=2, eval_strategy="no").scores
    assert {"eval_loss", "eval_accuracy", "train_loss"} <= run.scores.keys()
    assert run.scores == {name: trained[name] for name in run.scores}
    assert run.added_parameters == 4 * (32 * 32 + 32) + 2 * 32 + 2


def test_the_folder_holds_no_weights_paths_or_texts(unbroken, reviews, backbone):
    files = [path for path in unbroken.output_dir.rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {"", ".json", ".npz", ".csv", ".md", ".html", ".svg"}
    assert (unbroken.output_dir / "work/.gitignore").read_text() == "*\n"
    private = [str(reviews.parent), str(backbone), *(row["text"] for row in toy_data.reviews(120))]
    assert not [text for path in files for text in private if text.encode() in path.read_bytes()]
    with open_table(unbroken.output_dir / "results.csv") as table:
        assert [row.cells[table.find("status")] for row in table.rows] == ["finished"] * 4


def test_a_finished_grid_trains_nothing_wherever_its_files_are(grid, unbroken, copy, tmp_path, monkeypatch):
    monkeypatch.setattr(comparing, "local_workers", None)
    data = tmp_path / "renamed.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in toy_data.reviews(120)))
    moved = {"tasks": data, "model_name_or_path": shutil.copytree(grid["model_name_or_path"], tmp_path / "moved")}
    same = {"heads": "MHA,mha,cls", "num_pooled_layers": 2, "num_pooling_heads": 4, "logging_steps": 1, "lora_rank": 2}
    again = maxpoolbert.compare(**grid | moved | same, output_dir=copy)
    assert again.trained == 0
    assert (copy / "report.md").read_text() == (unbroken.output_dir / "report.md").read_text()


def test_heads_of_a_seed_see_the_same_batches(grid, tmp_path, monkeypatch):
    batches, collate = defaultdict(list), Collator.__call__

    def watched(self, rows):
        batches[id(self), self.tokenizer].append([row["input_ids"].tolist() for row in rows])
        return collate(self, rows)

    monkeypatch.setattr(Collator, "__call__", watched)
    small = {"train_sizes": ["6/class"], "per_device_train_batch_size": 4, "max_steps": 6, "heads": "max_seq_mha"}
    result = maxpoolbert.compare(**grid | small, output_dir=tmp_path)
    cls_1, head_1, cls_2, head_2 = [seen for seen in batches.values() if len(seen) >= 6]
    assert cls_1 == head_1 != cls_2 == head_2
    assert len({tuple(row) for batch in cls_1 for row in batch}) == 12
    scored = [(run.seed, ComparisonFolder(tmp_path).predictions(run).scored.tobytes()) for run in result.runs]
    assert len(set(scored)) == len({rows for _, rows in scored}) == 2


def test_other_data_is_not_pooled_and_a_test_file_is_scored(grid, copy, reviews, tmp_path):
    test = toy_data.write_csv(tmp_path / "test.csv", toy_data.reviews(11, seed=5))
    other = {"tasks": None, "train_file": reviews, "test_file": test, "heads": "cls", "seeds": [1], "keep_models": True}
    result = maxpoolbert.compare(**grid | other, output_dir=copy)
    assert sorted(len(table.series) for table in result.report.tables) == [1, 2]
    assert len({table.title for table in result.report.tables}) == 2
    [table] = [table for table in result.report.tables if table.scored_on == "11 test rows"]
    [run] = table.series[0].runs
    assert table.series[0].measured == {1: pytest.approx(run.scores["predict_accuracy"])}
    answers = [row["prediction"] == "positive" for row in maxpoolbert.predict(copy / "models" / run.name, test)]
    assert np.array_equal(answers, ComparisonFolder(copy).predictions(run).answers)


def test_a_failed_cell_is_shown_and_the_rest_go_on(grid, copy, capsys):
    line = flags(**grid | {"heads": "cls", "seeds": 1, "vary": "learning_rate=1e30,1e-4", "output_dir": copy})
    assert main(["compare", *line]) == 1
    assert "1 of the runs failed" in capsys.readouterr().err
    assert "seed 1 failed: Training diverged" in (copy / "report.md").read_text()
    assert sum(run.error is None for run in ComparisonFolder(copy).runs()) == 5


def test_a_dead_worker_fails_its_cell_alone_until_the_next_call(grid, unbroken, copy, monkeypatch):
    first, second = unbroken.runs[:2]
    process = Subprocess({})

    class Unlucky(ThisProcess):
        def call(self, function, argument):
            if not isinstance(argument, list) and argument.run.name == first.name:
                process.call(signal.raise_signal, signal.SIGKILL)
            return function(argument)

    forget(copy, first)
    forget(copy, second)
    with monkeypatch.context() as patch:
        patch.setattr(comparing, "local_workers", lambda *_, **__: [Unlucky()])
        result = maxpoolbert.compare(**grid, output_dir=copy)
    assert (result.trained, result.failed) == (2, 1)
    assert "lack of memory" in result.summary
    assert process.call(abs, -1) == 1
    process.close()
    assert scores(maxpoolbert.compare(**grid, output_dir=copy)) == scores(unbroken)


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_killed_grid_leaves_no_worker_and_resumes(grid, unbroken, tmp_path):
    folder = ComparisonFolder(tmp_path)
    call = partial(maxpoolbert.compare, **grid | {"workers": 1}, output_dir=tmp_path)
    parent = multiprocessing.get_context("fork").Process(target=call)  # A fork has its imports already.
    parent.start()
    # While another call seems to have a cell, the grid cannot finish before the kill.
    with folder.lock(unbroken.runs[-1].name):
        try:
            while parent.is_alive() and len(folder.runs()) < 2:
                time.sleep(0.1)
            [worker] = psutil.Process(parent.pid).children()
        finally:
            parent.kill()
    with suppress(psutil.NoSuchProcess):
        assert any(time.sleep(0.1) or worker.status() == psutil.STATUS_ZOMBIE for _ in range(1200))
    resumed = maxpoolbert.compare(**grid, output_dir=tmp_path)
    assert resumed.trained in (1, 2)
    assert scores(resumed) == scores(unbroken)


def test_a_cell_that_another_call_has_is_not_trained_twice(grid, unbroken, copy, monkeypatch):
    theirs, ours = sorted(unbroken.runs[:2], key=lambda run: run.seed)
    folder, has_lock = ComparisonFolder(copy), threading.Event()

    def other_call():
        with folder.lock(theirs.name):
            has_lock.set()
            while not folder.has_finished(ours):
                time.sleep(0.05)
            folder.save(theirs, ComparisonFolder(unbroken.output_dir).predictions(theirs))

    forget(copy, theirs)
    forget(copy, ours)
    threading.Thread(target=other_call, daemon=True).start()
    has_lock.wait()
    called = []
    monkeypatch.setattr(ThisProcess, "call", lambda _, function, cell: called.append(cell) or function(cell))
    assert scores(maxpoolbert.compare(**grid, output_dir=copy)) == scores(unbroken)
    assert [cell.run.name for cell in called[1:]] == [ours.name]


def test_cells_sent_through_submitit_give_the_same_scores(grid, unbroken, copy):
    forget(copy, unbroken.runs[0])
    # submitit's debug mode runs jobs in this process, which saves their imports.
    cluster = {"workers": None, "cluster": "debug", "cluster_options": ["timeout_min=10", "slurm_partition=gpu"]}
    result = maxpoolbert.compare(**grid | cluster, output_dir=copy)
    assert (result.trained, scores(result)) == (1, scores(unbroken))


def test_a_local_job_gives_its_result_or_says_that_it_died(tmp_path):
    [worker] = cluster_workers("local", None, {}, tmp_path, use_cpu=True)
    assert worker.call(abs, -1) == 1
    with pytest.raises(WorkerDied, match="ended without a result"):
        worker.call(signal.raise_signal, signal.SIGKILL)
    assert not list(tmp_path.glob("*_submitted.pkl"))


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        ("--tasks mprc", "neither a file nor a GLUE task"),
        ("--tasks stsb --data_dir GLUE --train_sizes 8/class", "row counts"),
        ("--tasks rte --data_dir GLUE --do_predict", "Leave out --do_predict"),
        ("--heads best", "Set --heads to all"),
        ("--heads max_cls --vary k=2,9", "the backbone has 4 layers"),
        ("--seeds 0", "use --seed 0"),
        ("--seeds one", "a range (7-9)"),
        ("--push_to_hub", "--keep_models"),
        ("--vary push_to_hub=true", "--keep_models"),
        ("--vary learning_rat=1,2", "Did you mean --learning_rate"),
        ("--vary learning_rate", "has no values"),
        ("--vary seed=1,2", "use --seeds"),
        ("--vary max_steps=1,2", "both fixed and an axis"),
        ("--train_sizes half", "8/class or all"),
        ("--metric f1", "accuracy, macro_f1"),
        ("--workers 1 --cluster local --cluster_options queue=1", "Check --cluster_options"),
        ("--report_only", "holds no comparison"),
    ],
)
def test_a_mistake_is_found_before_anything_trains(mistake, fix, grid, glue_dir, tmp_path, capsys):
    usual = {name: value for name, value in grid.items() if name != "heads" and f"--{name}" not in mistake}
    words = [str(glue_dir) if word == "GLUE" else word for word in mistake.split()]
    assert main(["compare", *flags(**usual, output_dir=tmp_path), *words]) == 1
    assert fix in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "runs").exists()
