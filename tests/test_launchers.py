"""`python`, `accelerate launch` and `torchrun`, as real processes."""

import csv
import json
import os
import socket
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import tiny
import torch
import toy_data
from processes import RUN_GLUE, TORCHRUN, as_downloader, flags, python
from safetensors.torch import load_file
from torch.testing import assert_close

from maxpoolbert import MaxPoolBertForSequenceClassification


def results(folder):
    return json.loads((folder / "all_results.json").read_text())


def test_lora_on_two_processes_gives_the_reported_pipeline_accuracy(backbone, glue_dir, tmp_path):
    settings = flags(model_name_or_path=backbone, task_name="mrpc", data_dir=glue_dir, output_dir=tmp_path)
    settings += flags(**toy_data.LEARNS_PAIRS)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = flags(main_process_ip="127.0.0.1", main_process_port=unused.getsockname()[1])
    launch = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", 2, *address]
    summary = python(*launch, RUN_GLUE, *settings, "--use_lora", "--activation_checkpointing").stdout
    assert summary.count("Validation: accuracy") == 1
    assert "| processes | 2 |" in (tmp_path / "README.md").read_text()
    rows = toy_data.glue_rows("dev")
    predictions, _ = as_downloader(
        """
        from transformers import pipeline
        result = pipeline("text-classification", folder, trust_remote_code=True)(pairs)
        """,
        folder=tmp_path,
        pairs=[{"text": a, "text_pair": b} for a, b, _ in rows],
    )
    labels = [["not_equivalent", "equivalent"][label] for _, _, label in rows]
    right = sum(prediction["label"] == label for prediction, label in zip(predictions, labels, strict=True))
    assert right / 21 == results(tmp_path)["eval_accuracy"] > 0.6


def test_one_and_two_processes_train_the_same_model_and_predict_every_row(glue_dir, tmp_path):
    backbone = tiny.save_backbone(tmp_path / "backbone", hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    start = MaxPoolBertForSequenceClassification.from_backbone(backbone, classifier_dropout=0)
    start.save_pretrained(backbone)
    settings = flags(model_name_or_path=backbone, task_name="rte", data_dir=glue_dir, recipe="standard", bf16=False)
    settings += flags(max_train_samples=32, optim="sgd", learning_rate=0.1, eval_strategy="epoch")
    settings += ["--do_train", "--do_eval", "--do_predict"]
    one, two = tmp_path / "one", tmp_path / "two"
    python("-m", "accelerate.commands.launch", "--cpu", RUN_GLUE, *settings, "--output_dir", one)
    python(*TORCHRUN, RUN_GLUE, *settings, "--output_dir", two)
    assert_close(load_file(one / "model.safetensors"), load_file(two / "model.safetensors"))
    assert results(one)["eval_accuracy"] == results(two)["eval_accuracy"]
    assert results(two)["eval_samples"] == 21
    first, second = (zipfile.Path(folder / "glue_submission.zip", "RTE.tsv").read_text() for folder in (one, two))
    assert first == second
    assert len(second.splitlines()) == 1 + 13


def test_a_launched_cpu_run_uses_every_core_and_can_load_batches_in_workers(backbone, reviews, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    settings = flags(model_name_or_path=backbone, train_file=reviews, test_file=reviews, output_dir=tmp_path)
    settings += flags(max_steps=1, use_cpu=True, dataloader_num_workers=2)
    log = python("-m", "accelerate.commands.launch", "--num_processes", 1, RUN_GLUE, *settings).stderr
    assert f"threads {min(psutil.cpu_count(logical=False), os.process_cpu_count())}," in log
    with (tmp_path / "predictions.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert sum(row["prediction"] == row["label"] for row in rows) / 120 == results(tmp_path)["predict_accuracy"]


def test_a_killed_process_resumes_to_the_same_weights(backbone, reviews, tmp_path, train):
    settings = {"validation_file": reviews, "max_steps": 150, "save_steps": 7, "save_total_limit": 2, "bf16": False}
    killed = tmp_path / "killed"
    command = [RUN_GLUE, *flags(model_name_or_path=backbone, train_file=reviews, output_dir=killed, **settings)]
    with subprocess.Popen([sys.executable, *command], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and len(list(killed.glob("checkpoint-*"))) < 2:
            time.sleep(0.005)
        process.kill()
    assert not (killed / "config.json").exists()
    assert "Resuming from" in python(*command).stderr
    unbroken = train(reviews, **settings).output_dir
    assert_close(load_file(killed / "model.safetensors"), load_file(unbroken / "model.safetensors"), atol=0, rtol=0)


SHARDED_STEP = """
import sys
tests, folder, rank = sys.argv[1:]
sys.path.append(tests)
import tiny, torch
from torch.distributed.fsdp import fully_shard
torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=int(rank), world_size=2)
mesh = torch.distributed.init_device_mesh("cpu", (2,))
model = tiny.classifier()
for module in [*model.backbone.encoder.layer, model]:
    fully_shard(module, mesh=mesh)
model(**tiny.batch(model), labels=torch.tensor([0, 1, 2, 0])).loss.backward()
gradients = {name: parameter.grad.full_tensor() for name, parameter in model.named_parameters()}
torch.save(gradients, f"{folder}/{rank}.pt")
torch.distributed.destroy_process_group()
"""


def test_a_model_sharded_by_fsdp_has_the_plain_models_gradients(tmp_path, request):
    step = partial(python, "-c", SHARDED_STEP, request.path.parent, tmp_path, fresh=False, timeout=300)
    with ThreadPoolExecutor() as pool:
        list(pool.map(step, range(2)))
    model = tiny.classifier()
    model(**tiny.batch(model), labels=torch.tensor([0, 1, 2, 0])).loss.backward()
    assert_close(torch.load(tmp_path / "0.pt"), {name: value.grad for name, value in model.named_parameters()})
