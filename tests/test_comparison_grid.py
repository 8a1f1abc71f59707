"""From what users type to the runs of a comparison."""

import shutil

import numpy as np
import pytest
import torch
import toy_data
from processes import python

from maxpoolbert.comparison.flags import parse_comparison_flags
from maxpoolbert.comparison.grid import choose_baseline, choose_seeds, expand, listed
from maxpoolbert.comparison.tasks import load_tasks
from maxpoolbert.comparison.variants import Variants
from maxpoolbert.comparison.workers import local_workers
from maxpoolbert.data.splitting import subsample
from maxpoolbert.data.task import Split
from maxpoolbert.problems import Problem
from maxpoolbert.training.recipes import REVISIONS


def parsed(line):
    return parse_comparison_flags([*line.split(), "--output_dir", "out"], "compare")


def test_help_imports_no_heavy_library():
    finished = python("-X", "importtime", "-m", "maxpoolbert", "compare", "--help")
    assert "--train_sizes" in finished.stdout
    assert not {"torch", "transformers", "numpy"} & set(finished.stderr.split())


@pytest.mark.parametrize(
    ("line", "seeds"),
    [
        ("", [1, 2, 3, 4, 5]),
        ("--seeds 3", [1, 2, 3]),
        ("--seed 42", [42]),
        ("--seeds 7 8 8", [7, 8]),
        ("--seeds 0,2, 5-7", [0, 2, 5, 6, 7]),
    ],
)
def test_seeds(line, seeds):
    assert choose_seeds(parsed(line).get("seeds"), parsed(line).get("seed")) == seeds


def test_an_axis_multiplies_only_the_runs_that_it_applies_to(backbone):
    given = parsed("--heads CLS,max-cls mha --vary k=1,2 lora=false,true --vary lora_rank 2 4")
    axes = [("heads", given["heads"]), *given["vary"].items()]
    settle = Variants().settle
    variants = {settle(flags)[0].key: flags["head"] for flags in expand({"model_name_or_path": backbone}, axes)}
    assert [[*variants.values()].count(head) for head in ("cls", "max_cls", "mha")] == [3, 6, 3]
    assert choose_baseline(["Mean", "recipe=standard"]) == {"head": "mean", "recipe": "standard"}


def test_whatever_changes_a_result_changes_the_variant(backbone, tmp_path, monkeypatch):
    def key(**flags):
        return Variants().settle({"model_name_or_path": backbone, "head": "mha"} | flags)[0].key

    edited = shutil.copytree(backbone, tmp_path / backbone.name)
    (edited / "README.md").write_text("A card.")
    assert key() == key(model_name_or_path=edited, use_lora=False, dataloader_num_workers=2, token="secret")
    assert key(num_train_epochs=3) == key(num_train_epochs=3.0)
    with (edited / "model.safetensors").open("ab") as weights:
        weights.write(b" ")
    keys = [key(), key(model_name_or_path=edited), key(bf16=False), key(train_size=8), key(max_seq_length=16)]
    monkeypatch.setitem(REVISIONS, "auto", REVISIONS["auto"] + 1)
    assert len({*keys, key()}) == 6


def test_glue_and_files_mix_and_namesakes_are_told_apart(glue_dir, tmp_path):
    files = [tmp_path / folder / "a,b.csv" for folder in ("old", "new", "copy")]
    for seed, file in zip((1, 2, 2), files, strict=True):
        file.parent.mkdir()
        toy_data.write_csv(file, toy_data.reviews(30, seed))
    tasks = load_tasks(listed(["RTE,sts-b", *map(str, files), "rte"]), {"data_dir": glue_dir, "test_file": files[0]})
    expected = {"RTE": "validation", "STS-B": "validation", "old/a,b.csv": "test", "new/a,b.csv": "test"}
    assert {task.record.name: task.record.scored for task in tasks} == expected


@pytest.mark.parametrize("problem", Problem)
def test_subsamples_are_stratified_and_nested(problem):
    classes = np.repeat([0, 1, 2], [140, 57, 3])
    labels = {Problem.SINGLE_LABEL: classes, Problem.MULTI_LABEL: np.eye(3)[classes]}.get(problem, np.arange(200.0))
    split = Split([("text",)] * 200, labels, list(range(200)), "")

    def rows(count, per_class=False, seed=1):
        return subsample(split, problem, count, per_class=per_class, seed=seed).lines

    assert set(rows(5)) < set(rows(20)) < set(rows(100)) < set(rows(999)) == set(range(200))
    assert rows(20) == rows(20) != rows(20, seed=2)
    if problem is Problem.REGRESSION:
        assert np.bincount(np.array(rows(20)) // 40).tolist() == [4] * 5
    else:
        assert set(classes[rows(3)]) == {0, 1, 2}
        assert np.bincount(classes[rows(100)]) == pytest.approx([70, 28.5, 1.5], abs=1)
        assert np.bincount(classes[rows(8, per_class=True)]).tolist() == [8, 8, 3]


def test_each_gpu_gets_a_worker(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    workers = local_workers(None, use_cpu=False)
    assert [worker.environment["CUDA_VISIBLE_DEVICES"] for worker in workers] == ["3", "5"]
    assert len(local_workers(None, use_cpu=True)) == 1
