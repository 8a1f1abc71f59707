"""The command line: flags, and one line for each mistake."""

import json
import sys

import pytest
from processes import RUN_GLUE, flags, python

from maxpoolbert.cli import main
from maxpoolbert.training.flags import parse_training_flags
from maxpoolbert.training.request import Request


def test_help_imports_no_heavy_library():
    finished = python("-X", "importtime", RUN_GLUE, "--help")
    assert "--num_pooled_layers" in finished.stdout
    assert not {"torch", "transformers", "numpy"} & set(finished.stderr.split())


@pytest.mark.parametrize("command", ["train", "predict", "explain", "export", "push", "compare", "refresh"])
def test_each_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"usage: maxpoolbert {command}" in capsys.readouterr().out


def test_only_given_flags_are_parsed(tmp_path):
    line = "--use_lora --lora_r 4 --bf16 false --learning_rate=1e-4 --hub_private_repo --do_train --report_to none"
    line += " --fsdp true"
    expected = {"use_lora": True, "lora_rank": 4, "bf16": False, "learning_rate": 1e-4, "hub_private_repo": True}
    expected |= {"do_train": True, "report_to": "none", "fsdp": True}
    assert parse_training_flags(line.split(), "train") == expected
    (tmp_path / "flags.json").write_text(json.dumps(expected))
    assert parse_training_flags([str(tmp_path / "flags.json")], "train") == expected


@pytest.mark.parametrize(
    ("given", "stages"),
    [
        ({}, {"train", "validation"}),
        ({"test_file": "x.csv"}, {"train", "validation", "test"}),
        ({"do_eval": False}, {"train"}),
        ({"do_predict": True}, {"test"}),
        ({"do_train": True, "eval_strategy": "epoch"}, {"train", "validation"}),
    ],
)
def test_stages(given, stages):
    assert Request.from_flags(given).stages == stages


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        ({"task_name": "mprc"}, "one of: cola, sst2, mrpc"),
        ({"head": "best"}, "Set --head to one of: max_cls"),
        ({"task_name": "rte", "data_dir": "nowhere"}, "the folder that holds RTE/train.tsv"),
        ({"task_name": "rte"}, "Check the network, or set --data_dir"),
        ({"task_name": "rte", "train_file": "x.csv"}, "one source of data"),
        ({"train_file": "nowhere.csv"}, "nowhere.csv"),
        ({"model_name_or_path": "./nowhere"}, "Set --model_name_or_path"),
        ({"model_name_or_path": "someone/unreachable"}, "the network"),
        ({"num_pooled_layers": 9}, "from 1 to 4"),
        ({"num_pooling_heads": 5}, "divisor of 32"),
        ({"warmup_ratio": 0.1}, "Use --warmup_steps"),
        ({"group_by_length": True}, "--train_sampling_strategy"),
        ({"lerning_rate": 1}, "Did you mean --learning_rate?"),
        ({"learning_rate": "fast"}, "invalid float value"),
        ({"per_device_train_batch_size": 0}, "above 0"),
        ({"seed": -1}, "--seed must be from 0"),
        ({"fp16": True, "bf16": True}, "At most one of fp16 and bf16"),
        ({"metric_for_best_model": "f2"}, "one of: loss, accuracy, macro_f1"),
        ({"resume_from_checkpoint": "nowhere"}, "not a whole checkpoint"),
        ({"do_eval": True}, "Give --validation_file"),
        ({"report_to": "nowhere"}, "nowhere is not supported"),
    ],
    ids=str,
)
def test_a_mistake_gets_one_line_before_training(mistake, fix, backbone, tmp_path, capsys):
    assert main(["train", *flags(**{"model_name_or_path": backbone, "output_dir": tmp_path} | mistake)]) == 1
    log = capsys.readouterr().err
    assert log.splitlines()[-1].startswith("error: ")
    assert fix in log.splitlines()[-1]
    assert "Settings:" not in log


def test_train_predict_explain_and_export(backbone, reviews, tmp_path, capsys):
    model = str(tmp_path / "model")
    assert main(["train", *flags(model_name_or_path=backbone, train_file=reviews, output_dir=model, max_steps=2)]) == 0
    assert "Validation: accuracy" in capsys.readouterr().out
    assert main(["explain", model, "a good great film", "--output", str(tmp_path / "why.html")]) == 0
    assert "positive" in (tmp_path / "why.html").read_text()
    models = [model]
    if sys.version_info < (3, 15):  # onnxruntime has no later build.
        models.append(str(tmp_path / "served"))
        assert main(["export", model, "--output", models[1]]) == 0
    for name in models:
        piped = python("-m", "maxpoolbert", "predict", name, input="id,Text\n007,a good great film\n")
        assert piped.stdout.startswith("id,Text,prediction,confidence\n007,a good great film,positive,")
