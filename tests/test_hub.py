"""The real Hub client against a loopback server."""

import re
import shlex

import datasets
import pytest
import torch
import toy_data
from huggingface_hub import ModelCard
from loopback_hub import Fault, LoopbackHub
from processes import RUN_GLUE, as_downloader, flags, python

from maxpoolbert import MaxPoolBertForSequenceClassification, UserError, load_adapter
from maxpoolbert.cli import main

IDS = [[2, 5, 14, 9, 3]]


@pytest.fixture
def hub(tmp_path):
    with LoopbackHub() as server, server.in_this_process(tmp_path / "home"):
        yield server


@pytest.fixture
def environment(hub, tmp_path):
    return hub.environment | {"HF_HOME": str(tmp_path / "home"), "HF_TOKEN": ""}


@pytest.fixture
def run_glue(environment, backbone, tmp_path):
    def run(**values):
        settings = {"model_name_or_path": backbone, "output_dir": tmp_path / "out", "max_steps": 4} | values
        return python(RUN_GLUE, *flags(**settings), environment=environment)

    return run


def local_logits(folder):
    return MaxPoolBertForSequenceClassification.from_pretrained(folder)(torch.tensor(IDS)).logits[0].tolist()


def test_every_pushed_revision_loads_and_none_holds_data_or_the_token(hub, train, reviews, backbone, tmp_path):
    pushing = {"push_to_hub": True, "hub_token": hub.token, "hub_strategy": "checkpoint", "save_steps": 3}
    train(reviews, test=reviews, use_lora=True, **pushing)
    repository = hub.repos["someone/out"]
    assert repository.private
    secrets = [hub.token, *(row["text"] for row in toy_data.reviews(120))]
    for commit in repository.commits:
        assert not [name for name, data in commit.items() for secret in secrets if secret.encode() in data]
    final = repository.commits[-1]
    assert {"adapter/adapter_model.safetensors", "last-checkpoint/optimizer.pt"} <= final.keys()
    assert not {"report.html", "predictions.csv", "adapter_config.json"} & final.keys()
    card = final["README.md"].decode()
    assert not [name for name, data in final.items() if str(tmp_path.parent).encode() in data]

    revisions = [sha for sha, files in repository.snapshots.items() if "model.safetensors" in files]
    assert len(revisions) >= 3
    result, _ = as_downloader(
        """
        import torch
        from transformers import AutoModelForSequenceClassification as Auto
        models = [Auto.from_pretrained("someone/out", revision=sha, trust_remote_code=True) for sha in revisions]
        exec(snippet)
        result = name, [model(torch.tensor(ids)).logits[0].tolist() for model in models]
        """,
        environment=hub.environment | {"HF_TOKEN": hub.token},
        revisions=[*revisions, "main"],
        ids=IDS,
        snippet=re.search(r"```python\n(.*?)```", card, re.DOTALL)[1],
    )
    assert result[0] == "someone/out"
    assert result[1][-1] == local_logits(tmp_path / "out")

    torch.manual_seed(5)
    adapted = load_adapter("someone/out", backbone=str(backbone), token=hub.token)
    assert adapted(torch.tensor(IDS)).logits[0].tolist() == pytest.approx(result[1][-1], abs=1e-3)


def test_glue_and_backbone_come_from_the_hub_and_the_card_says_so(hub, run_glue, backbone, tmp_path):
    data = tmp_path / "glue"
    configs = {"mnli": ["train", *(f"{a}_{b}" for a in ("validation", "test") for b in ("matched", "mismatched"))]}
    configs["ax"] = ["test"]
    names = ["neutral", "entailment", "contradiction"]  # Not our order: labels must match by name.
    features = datasets.Features(
        {"premise": datasets.Value("string"), "hypothesis": datasets.Value("string")}
        | {"label": datasets.ClassLabel(names=names)}
    )
    readme = "---\nconfigs:\n"
    for config, splits in configs.items():
        readme += f"- config_name: {config}\n  data_files:\n"
        for split in splits:
            rows = toy_data.glue_rows("train")
            rows = [{"premise": a, "hypothesis": b, "label": -1 if "test" in split else y} for a, b, y in rows]
            datasets.Dataset.from_list(rows, features).to_parquet(data / config / f"{split}.parquet")
            readme += f"  - split: {split}\n    path: {config}/{split}.parquet\n"
    (data / "README.md").write_text(readme + "---\n")
    hub.add_repo("nyu-mll/glue", data, repo_type="dataset")
    hub.add_repo("someone/tiny", backbone)

    stages = {"do_train": True, "do_eval": True, "do_predict": True, "push_to_hub": True, "token": hub.token}
    run_glue(
        model_name_or_path="someone/tiny",
        task_name="mnli",
        hub_model_id="someone/nli",
        **stages,
        **toy_data.LEARNS_PAIRS,
    )
    assert not hub.repos["someone/nli"].private
    text = hub.repos["someone/nli"].commits[-1]["README.md"].decode()
    card = ModelCard(text).data
    assert (card.base_model, card.pipeline_tag) == ("someone/tiny", "text-classification")
    scores = {score.dataset_split: score.metric_value for score in card.eval_results}
    assert scores.keys() == {"validation_matched", "validation_mismatched"}
    assert min(scores.values()) > 0.8
    assert "| seed | 42 |" in text
    answers = toy_data.read_archive(tmp_path / "out/glue_submission.zip")["AX.tsv"][1::2]
    assert sum(line.endswith("neutral") for line in answers) > 0.8 * len(answers)


def test_a_hub_dataset_trains_with_its_class_names(hub, train, tmp_path, capsys):
    rows = datasets.Dataset.from_list(toy_data.reviews(60)).class_encode_column("label")
    rows.to_parquet(tmp_path / "data/train.parquet")
    hub.add_repo("someone/reviews", tmp_path / "data", repo_type="dataset")
    train(dataset_name="someone/reviews")
    assert "2 classes (negative, positive)" in capsys.readouterr().err


def test_a_failed_push_keeps_the_model_and_its_command_pushes_again(hub, train, reviews, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", hub.token)
    hub.faults = [Fault("POST .*/commit/", 500)]
    with pytest.raises(UserError, match="The model is safe in") as raised:
        train(reviews, push_to_hub=True)
    hub.faults = []
    assert main(shlex.split(str(raised.value).rpartition("Push it again with: maxpoolbert")[2])) == 0
    assert hub.repos["someone/out"].private
    pushed = hub.repos["someone/out"].commits[-1]["model.safetensors"]
    assert pushed == (tmp_path / "out/model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("token", "message"), [(None, "needs a Hub token"), ("read_token", "may write"), ("token", "exists and is public")]
)
def test_a_push_that_cannot_work_is_refused_before_training(token, message, hub, train, reviews, backbone, capsys):
    hub.add_repo("someone/out", backbone)
    with pytest.raises(UserError, match=message):
        train(reviews, push_to_hub=True, hub_token=token and getattr(hub, token))
    assert "Settings:" not in capsys.readouterr().err


def test_nothing_is_pushed_after_a_nan(hub, train, reviews):
    with pytest.raises(UserError, match="diverged"):
        train(reviews, recipe="standard", learning_rate=1e30, push_to_hub=True, hub_token=hub.token, save_steps=2)
    assert hub.repos["someone/out"].commits == []
