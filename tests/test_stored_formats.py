"""Everything that a release wrote still opens, and whatever a later one writes is refused clearly."""

import json
import shutil

import pytest
import stored
import torch
from processes import as_downloader
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoTokenizer

import maxpoolbert
from configuration_maxpoolbert import FORMAT_VERSION
from maxpoolbert import MaxPoolBertForSequenceClassification, MaxPoolBertModel, UserError
from maxpoolbert.inference import exported

LOGITS = torch.tensor(stored.LOGITS)


def run(model):
    tokenizer = AutoTokenizer.from_pretrained(stored.CHECKPOINT, trust_remote_code=False)
    return model(**tokenizer(stored.TEXTS, padding=True, return_tensors="pt"))


def test_the_installed_classes_load_every_weight():
    model = MaxPoolBertForSequenceClassification.from_pretrained(stored.CHECKPOINT)
    assert_close(dict(model.state_dict()), load_file(stored.CHECKPOINT / "model.safetensors"), atol=0, rtol=0)
    assert_close(run(model).logits, LOGITS)
    sentences = run(MaxPoolBertModel.from_pretrained(stored.CHECKPOINT)).pooler_output
    assert_close(model.classifier.projection(sentences) * model.config.logit_scale, LOGITS)


def test_the_checkpoints_frozen_code_runs():
    logits, _ = as_downloader(
        """
        from transformers import AutoModelForSequenceClassification, AutoTokenizer
        model = AutoModelForSequenceClassification.from_pretrained(folder, trust_remote_code=True)
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
        result = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits.tolist()
        """,
        folder=stored.CHECKPOINT,
        texts=stored.TEXTS,
    )
    assert_close(torch.tensor(logits), LOGITS)


@pytest.mark.parametrize("folder", [stored.CHECKPOINT, stored.CHECKPOINT / "adapter"], ids=["run", "adapter"])
def test_the_adapter_loads_on_its_backbone(folder):
    assert_close(run(maxpoolbert.load_adapter(folder, backbone=str(stored.BACKBONE))).logits, LOGITS)


@pytest.mark.parametrize("folder", [stored.CHECKPOINT, stored.EXPORT], ids=["checkpoint", "export"])
def test_predict_gives_the_stored_answers(folder):
    if folder == stored.EXPORT:
        pytest.importorskip("onnxruntime")
    confidences, indices = LOGITS.softmax(1).max(1)
    rows = maxpoolbert.predict(folder, stored.TEXTS)
    assert [row["prediction"] for row in rows] == [stored.LABELS[index] for index in indices]
    assert [row["confidence"] for row in rows] == pytest.approx(confidences.tolist(), abs=1e-5)


def test_training_starts_from_every_weight(train, reviews):
    folder = train(
        reviews, validation=reviews, model_name_or_path=stored.CHECKPOINT, learning_rate=1e-6, max_steps=2
    ).output_dir
    before, after = (load_file(path / "model.safetensors") for path in (stored.CHECKPOINT, folder))
    assert_close(after, before, atol=1e-4, rtol=0)
    assert not torch.equal(after["classifier.projection.weight"], before["classifier.projection.weight"])


@pytest.fixture
def newer(tmp_path):
    folder = shutil.copytree(stored.FOLDER, tmp_path / "newer")
    versions = {"checkpoint/config.json": FORMAT_VERSION, "export/maxpoolbert.json": exported.FORMAT_VERSION}
    for name, version in (versions | {"checkpoint/adapter/maxpoolbert_adapter.json": FORMAT_VERSION}).items():
        record = json.loads((folder / name).read_bytes())
        record.get("config", record)["format_version"] = version + 1
        (folder / name).write_text(json.dumps(record))
    return folder


REFUSAL = r"format \d+, and this code reads up to \d+\. Upgrade maxpoolbert"


def test_a_newer_checkpoint_is_refused(newer, train, reviews):
    with pytest.raises(ValueError, match=REFUSAL):
        MaxPoolBertForSequenceClassification.from_pretrained(newer / "checkpoint")
    with pytest.raises(UserError, match=REFUSAL):
        maxpoolbert.predict(newer / "checkpoint", stored.TEXTS)
    with pytest.raises(UserError, match=REFUSAL):
        train(reviews, model_name_or_path=newer / "checkpoint")


def test_a_newer_adapter_is_refused(newer):
    with pytest.raises(ValueError, match=REFUSAL):
        maxpoolbert.load_adapter(newer / "checkpoint/adapter", backbone=str(stored.BACKBONE))


def test_a_newer_export_is_refused(newer):
    pytest.importorskip("onnxruntime")
    with pytest.raises(UserError, match=REFUSAL):
        maxpoolbert.predict(newer / "export", stored.TEXTS)
