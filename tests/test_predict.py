import csv
import io
import json
import math
import subprocess
import sys

import pandas as pd
import pytest
import tiny
import torch
from loopback_hub import LoopbackHub
from processes import python
from safetensors.torch import load_file, save_file
from transformers import pipeline

from maxpoolbert import UserError
from maxpoolbert.inference import prediction
from maxpoolbert.inference.checkpoint import CheckpointClassifier
from maxpoolbert.inference.prediction import predict, predict_to_file
from maxpoolbert.tokens import NO_LENGTH_LIMIT

LABELS = {0: "007", 1: "NA", 2: "other"}
TEXTS = ["good", "the plot was very dull", "a nice cast and a poor story " * 30, "so bad", "it is quite fine"]


def save(folder, max_length=NO_LENGTH_LIMIT, **options):
    """Saves a checkpoint, and returns a stock pipeline to compare with."""
    model, tokenizer = tiny.classifier(**{"id2label": LABELS, "text_columns": ["body"], **options}), tiny.tokenizer()
    tokenizer.model_max_length = max_length
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return pipeline("text-classification", model=model, tokenizer=tokenizer, top_k=None, device="cpu")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save(folder)
    return folder


def read(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_ranked_labels_match_the_pipeline_across_chunks(tmp_path, monkeypatch):
    expected = save(tmp_path, logit_scale=3.0)(TEXTS)
    monkeypatch.setattr(prediction, "CHUNK_ROWS", 3)
    rows = predict(tmp_path, TEXTS, top_k=9)
    assert [row["body"] for row in rows] == TEXTS
    for row, ranked in zip(rows, expected, strict=True):
        assert list(row.values())[1::2] == [item["label"] for item in ranked]
        assert list(row.values())[2::2] == pytest.approx([item["score"] for item in ranked], abs=1e-5)
    assert list(rows[0])[1:5] == ["prediction", "confidence", "prediction_2", "confidence_2"]


def test_a_file_keeps_its_columns_order_and_empty_texts(model, tmp_path, capsys):
    (tmp_path / "in.csv").write_text("id; Body ;Prediction\n007; so bad ;=1+1\n8;;x\n9;good;y\n")
    assert predict_to_file(model, tmp_path / "in.csv", tmp_path / "out.csv") == 3
    first, empty, last = read(tmp_path / "out.csv")
    assert list(first) == ["id", "Body", "Prediction", "new_prediction", "new_confidence"]
    assert (first["id"], first["Prediction"]) == ("007", "'=1+1")
    assert list(empty.values()) == ["8", "", "x", "", ""]
    for row, alone in zip((first, last), predict(model, ["so bad", "good"]), strict=True):
        assert (row["new_prediction"], float(row["new_confidence"])) == (alone["prediction"], alone["confidence"])
    assert "1 of 3 rows had no text" in capsys.readouterr().err


def test_standard_input_to_standard_output(model, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"message\ngood\n")))
    assert predict_to_file(model, "-", "-") == 1
    printed, [row] = capsys.readouterr(), predict(model, ["good"])
    assert printed.out == f"message,prediction,confidence\ngood,{row['prediction']},{row['confidence']}\n"
    assert "only column" in printed.err


def test_a_first_row_that_may_be_a_text_is_not_dropped(model, tmp_path):
    (tmp_path / "lines.txt").write_text("a good film\nso very dull\n")
    with pytest.raises(UserError, match="a text or the column's name"):
        predict(model, tmp_path / "lines.txt")
    assert len(predict(model, tmp_path / "lines.txt", text_column="a good film")) == 1


def test_no_rows_and_no_texts(model):
    assert predict(model, []) == []
    assert predict(model, [None, " ", math.nan]) == [
        {"body": text, "prediction": None, "confidence": None} for text in ("", " ", "")
    ]


def test_low_confidence_empties_the_prediction_alone(model):
    rows = predict(model, TEXTS)
    limit = sorted(row["confidence"] for row in rows)[2]
    expected = [row | {"prediction": None} if row["confidence"] < limit else row for row in rows]
    assert predict(model, TEXTS, min_confidence=limit) == expected != rows


def test_regression_gives_the_value(tmp_path):
    expected = save(tmp_path, num_labels=1, id2label={0: "score"}, logit_scale=2.0, logit_offset=[10.0])(TEXTS)
    rows = predict(tmp_path, TEXTS)
    assert [row["prediction"] for row in rows] == pytest.approx([item["score"] for [item] in expected])
    assert {row["confidence"] for row in rows} == {None}
    for option in ({"top_k": 2}, {"min_confidence": 0.5}):
        with pytest.raises(UserError, match=f"--{next(iter(option))}"):
            predict(tmp_path, TEXTS, **option)


def test_multi_label_uses_the_thresholds(tmp_path):
    [ranked] = save(tmp_path, problem_type="multi_label_classification", label_thresholds=[0.01, 0.99, 0.01])(["good"])
    scores = {item["label"]: item["score"] for item in ranked}
    predict_to_file(tmp_path, ["good"], tmp_path / "out.jsonl")
    row = json.loads((tmp_path / "out.jsonl").read_text())
    assert row["prediction"] == ["007", "other"]
    assert row["confidence"] == pytest.approx(scores["007"] * (1 - scores["NA"]) * scores["other"], abs=1e-5)


def test_pairs_are_found_by_name(tmp_path):
    [ranked] = save(tmp_path, text_columns=["first", "second"])([{"text": "good", "text_pair": "so dull"}])
    for data in ([("good", "so dull")], pd.DataFrame({"Second": ["so dull"], "FIRST": ["good"]})):
        assert predict(tmp_path, data)[0]["confidence"] == pytest.approx(ranked[0]["score"], abs=1e-5)
    with pytest.raises(UserError, match="reads a pair"):
        predict(tmp_path, ["good"])
    with pytest.raises(UserError, match="--text_pair_column"):
        predict(tmp_path, pd.DataFrame({"first": ["good"], "other": ["bad"]}))


def test_doubt_about_columns_names_the_flag(model):
    frame = pd.DataFrame({"id": ["1"], "message": ["good"]})
    with pytest.raises(UserError, match="--text_column"):
        predict(model, frame)
    assert predict(model, frame, text_column="Message")[0]["confidence"] == predict(model, ["good"])[0]["confidence"]
    with pytest.raises(UserError, match="reads one text"):
        predict(model, frame, text_column="message", text_pair_column="id")
    with pytest.raises(UserError, match="only texts"):
        predict(model, [{"body": "good"}])


def test_cut_rows_are_counted(tmp_path, capsys):
    [ranked] = save(tmp_path, max_length=16)([TEXTS[2]], truncation=True)
    rows = predict(tmp_path, [TEXTS[2], *TEXTS])
    assert rows[0]["confidence"] == pytest.approx(ranked[0]["score"], abs=1e-5)
    assert "2 of 6 rows were cut to 16 tokens" in capsys.readouterr().err


@pytest.mark.parametrize(("limit", "value"), [("CHUNK_ROWS", 4), ("CHUNK_CHARACTERS", 16)])
def test_chunks_are_bounded_and_repeats_run_once(model, monkeypatch, limit, value):
    sizes, run = [], CheckpointClassifier._run
    monkeypatch.setattr(CheckpointClassifier, "_run", lambda *args: sizes.append(len(args[1])) or run(*args))
    monkeypatch.setattr(prediction, limit, value)
    rows = predict(model, ["good", "dull", "good", "good", "nice"])
    assert sizes == [2, 1]
    assert rows[0] == rows[2] != rows[1]


@pytest.mark.parametrize("link", [None, "symlink_to", "hardlink_to"])
def test_the_input_is_never_replaced(model, tmp_path, link):
    source = output = tmp_path / "in.csv"
    source.write_text("body\ngood\n")
    if link:
        getattr(output := tmp_path / "out.csv", link)(source)
    with pytest.raises(UserError, match="is the input"):
        predict_to_file(model, source, output)
    assert source.read_text() == "body\ngood\n"


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [("out.doc", {}, "must end in"), ("-", {"top_k": 0}, "--top_k"), ("-", {"min_confidence": 90}, "0 to 1")],
)
def test_bad_options_fail_before_the_model_is_read(tmp_path, output, options, message):
    with pytest.raises(UserError, match=message):
        predict_to_file(tmp_path / "missing", ["good"], output, **options)


def test_no_code_from_the_checkpoint_runs(model, tmp_path):
    save(tmp_path)
    for file in tmp_path.glob("*.py"):
        file.write_text("raise SystemExit('The checkpoint ran code.')")
    config = json.loads((tmp_path / "config.json").read_text())
    config["attn_implementation"] = config["backbone_config"]["attn_implementation"] = "not_an_implementation"
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert predict(tmp_path, TEXTS) == predict(model, TEXTS)


def test_unusable_models_get_one_line(tmp_path):
    for name in ("pickled", "headless", "wordless"):
        save(tmp_path / name)
    weights = load_file(tmp_path / "pickled/model.safetensors")
    torch.save(weights, tmp_path / "pickled/pytorch_model.bin")
    (tmp_path / "pickled/model.safetensors").unlink()
    del weights["classifier.projection.weight"]
    save_file(weights, tmp_path / "headless/model.safetensors")
    (tmp_path / "wordless/tokenizer.json").unlink()
    tiny.save_backbone(tmp_path / "stock")
    messages = {"missing": "no model at", "stock": "not a MaxPoolBERT", "pickled": "safetensors"}
    for name, message in (messages | {"headless": "lacks 1", "wordless": "tokenizer"}).items():
        with pytest.raises(UserError, match=message) as raised:
            predict(tmp_path / name, ["good"])
        assert "\n" not in str(raised.value)


def test_a_hub_id_loads_without_a_prompt(model, tmp_path):
    code = "from maxpoolbert.inference.prediction import predict; print(predict('someone/model', ['good']))"
    with LoopbackHub() as hub:
        hub.add_repo("someone/model", model)
        printed = python("-c", code, environment=hub.environment | {"HF_HOME": str(tmp_path)}, fresh=False).stdout
    assert printed.strip() == str(predict(model, ["good"]))
    assert not list(tmp_path.rglob("*.py"))


def test_importing_needs_no_torch():
    modules = ", ".join(f"maxpoolbert.inference.{name}" for name in ("prediction", "explanation", "exporting"))
    code = f"import sys, {modules}; assert not {{'torch', 'transformers', 'onnxruntime'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
