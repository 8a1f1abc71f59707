"""Backbones go in whole, and checkpoints come back whole, with or without the package."""

import ast
import json
import sys

import pytest
import tiny
import torch
import transformers
from processes import ROOT, as_downloader
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoConfig, AutoModel, AutoModelForMaskedLM, AutoModelForSequenceClassification
from transformers.dynamic_module_utils import get_relative_imports

from maxpoolbert import MaxPoolBertForSequenceClassification as Classifier

HUB_FILES = sorted(ROOT.glob("*_maxpoolbert.py"))


def tensors(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


def assert_equal(actual, expected):
    assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_backbone_tensors_equal_the_sources_and_survive_a_save(family, tmp_path):
    source = AutoModelForMaskedLM.from_config(tiny.backbone_config(family))
    source.save_pretrained(tmp_path / "source")
    model = Classifier.from_backbone(tmp_path / "source", num_labels=3)
    assert_equal(tensors(model.backbone), tensors(source.base_model))
    model.save_pretrained(tmp_path / "ours")
    loaded = Classifier.from_pretrained(tmp_path / "ours")
    assert_equal(tensors(loaded), tensors(model))
    assert_equal(loaded(**tiny.batch(model)).logits, model(**tiny.batch(model)).logits)
    assert str(tmp_path) not in (tmp_path / "ours/config.json").read_text()


def test_a_missing_backbone_weight_is_an_error(tmp_path):
    tiny.classifier().save_pretrained(tmp_path / "ours")
    for folder, load in [
        (tiny.save_backbone(tmp_path / "stock"), Classifier.from_backbone),
        (tmp_path / "ours", Classifier.from_pretrained),
    ]:
        weights = load_file(folder / "model.safetensors")
        save_file({k: v for k, v in weights.items() if "layer.2.output" not in k}, folder / "model.safetensors")
        with pytest.raises(ValueError, match=r"lacks 4 of the model's weights.*layer\.2"):
            load(folder)


def test_from_pretrained_on_a_plain_encoder_names_from_backbone(backbone):
    with pytest.raises(ValueError, match="from_backbone"):
        Classifier.from_pretrained(backbone)


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("gpt2", {}, "is a decoder"),
        ("llama", {}, "is a decoder"),
        ("bert", {"is_decoder": True}, "is a decoder"),
        ("t5", {}, "is an encoder-decoder"),
        ("bart", {}, "is an encoder-decoder"),
        ("vit", {}, "is not a text model"),
    ],
)
def test_other_architectures_are_named(model_type, options, message, tmp_path):
    AutoConfig.for_model(model_type, **options).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        Classifier.from_backbone(tmp_path)


def test_a_new_head_is_xavier_and_repeats_per_seed(backbone):
    def head(seed):
        torch.manual_seed(seed)
        return Classifier.from_backbone(backbone).classifier

    assert_equal(head(1).state_dict(), head(1).state_dict())
    assert not torch.equal(head(1).query.weight, head(2).query.weight)
    for name in ("query", "key", "value", "output"):
        assert getattr(head(1), name).weight.abs().max().item() == pytest.approx((6 / 64) ** 0.5, rel=0.02)


def test_cls_starts_from_the_backbones_pooler(backbone):
    model = Classifier.from_backbone(backbone, head="cls")
    assert_equal(model.classifier.dense.state_dict(), AutoModel.from_pretrained(backbone).pooler.dense.state_dict())


def test_hub_kernels_are_off_unless_asked_for(backbone, tmp_path):
    started = Classifier.from_backbone(backbone)
    started.save_pretrained(tmp_path)
    for model in (started, Classifier.from_pretrained(tmp_path), Classifier.from_backbone(tmp_path)):
        assert not model.use_kernels and not model.backbone.use_kernels
    assert Classifier.from_pretrained(tmp_path, use_kernels=True).use_kernels


def test_half_precision_weights_start_training_in_float32(backbone, tmp_path):
    AutoModel.from_pretrained(backbone).half().save_pretrained(tmp_path / "stock")
    tiny.classifier().bfloat16().save_pretrained(tmp_path / "ours")
    for folder in tmp_path.iterdir():
        assert {parameter.dtype for parameter in Classifier.from_backbone(folder).parameters()} == {torch.float32}


@pytest.mark.parametrize("kind", ["stock", "ours"])
def test_a_fine_tuned_checkpoint_keeps_its_labels_by_name_or_takes_new_ones(kind, tmp_path):
    labels = {0: "Contradiction", 1: "Neutral", 2: "Entailment"}
    stock = AutoModelForSequenceClassification.from_config(tiny.backbone_config(id2label=labels)).eval()
    source = stock if kind == "stock" else tiny.classifier(head="cls", id2label=labels, logit_offset=[1, 2, 3])
    source.save_pretrained(tmp_path)
    model = Classifier.from_backbone(tmp_path, head="cls", label2id={"entailment": 0, "neutral": 1, "contradiction": 2})
    inputs = tiny.batch(model)
    assert model.is_fine_tuned
    assert_close(model(**inputs).logits, source(**inputs).logits.flip(1))

    other = Classifier.from_backbone(tmp_path, head="mha", num_labels=5)
    assert not other.is_fine_tuned
    assert other(**inputs).logits.shape == (4, 5)
    assert_equal(other.get_input_embeddings().weight, source.get_input_embeddings().weight)


def test_hub_files_import_only_torch_transformers_and_each_other():
    allowed = {"torch", "transformers", *sys.stdlib_module_names, *(path.stem for path in HUB_FILES)}
    for path in HUB_FILES:
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 10))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                assert {name.partition(".")[0] for name in names} <= allowed


def test_a_downloader_can_load_save_train_and_use_a_pipeline(tmp_path):
    models = {
        "bert": tiny.classifier(id2label=dict(enumerate("xyz"))),
        "modernbert": tiny.classifier("modernbert", num_labels=1),
    }
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
        tiny.tokenizer().save_pretrained(tmp_path / name)
    texts = ["a good film", "it was so very dull , really"]
    result, log = as_downloader(
        """
        import torch
        from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer
        from transformers import Trainer, TrainingArguments, pipeline
        result = {}
        for name in ("bert", "modernbert"):
            assert AutoConfig.from_pretrained(f"{root}/{name}", trust_remote_code=True).head == "max_seq_mha"
            model = AutoModelForSequenceClassification.from_pretrained(f"{root}/{name}", trust_remote_code=True)
            assert type(model).__module__.startswith("transformers_modules.")
            tokenizer = AutoTokenizer.from_pretrained(f"{root}/{name}", trust_remote_code=True)
            model.save_pretrained(f"{root}/{name}-again")
            tokenizer.save_pretrained(f"{root}/{name}-again")
            classify = pipeline("text-classification", f"{root}/{name}-again", trust_remote_code=True, batch_size=2)
            result[name] = classify(texts)
            loaded = classify.model
            torch.save(dict(loaded.named_parameters()) | dict(loaded.named_buffers()), f"{root}/{name}.pt")
        base = AutoModel.from_pretrained(f"{root}/bert-again", trust_remote_code=True)
        result["shapes"] = [list(part.shape) for part in base(**tokenizer(texts[:1], return_tensors="pt")).values()]

        rows = [dict(tokenizer(text), label=float(index)) for index, text in enumerate(texts)]
        arguments = TrainingArguments("out", max_steps=8, use_cpu=True)
        trainer = Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer)
        before = trainer.evaluate(rows)["eval_loss"]
        trainer.train()
        result["losses"] = [before, trainer.evaluate(rows)["eval_loss"]]
        """,
        root=tmp_path,
        texts=texts,
    )
    assert "not supported" not in log
    assert "UNEXPECTED" not in log
    inputs = tiny.tokenizer()(texts, padding=True, return_tensors="pt")
    scores, indices = models["bert"](**inputs).logits.softmax(1).max(1)
    assert [row["label"] for row in result["bert"]] == ["xyz"[index] for index in indices]
    assert [row["score"] for row in result["bert"]] == pytest.approx(scores.tolist(), abs=1e-6)
    raw = models["modernbert"](**inputs).logits[:, 0]
    assert [row["score"] for row in result["modernbert"]] == pytest.approx(raw.tolist(), abs=1e-6)
    assert result["shapes"] == [[1, 5, 32], [1, 32]]
    assert result["losses"][1] < result["losses"][0]
    for name, model in models.items():
        assert_equal(torch.load(tmp_path / f"{name}.pt"), tensors(model))
        again = tmp_path / f"{name}-again"
        assert all((again / path.name).read_bytes() == path.read_bytes() for path in HUB_FILES)
        config = json.loads((again / "config.json").read_text())
        assert config["format_version"] == 1
        assert config["auto_map"] == {
            "AutoConfig": "configuration_maxpoolbert.MaxPoolBertConfig",
            "AutoModel": "modeling_maxpoolbert.MaxPoolBertModel",
            "AutoModelForSequenceClassification": "modeling_maxpoolbert.MaxPoolBertForSequenceClassification",
        }


def test_the_model_file_imports_every_other_itself():
    """From a folder, transformers 5.0 does not follow the imports of the files that it copies."""
    named = get_relative_imports(ROOT / "modeling_maxpoolbert.py")
    assert {"modeling_maxpoolbert", *named} == {path.stem for path in HUB_FILES}


def test_two_checkpoints_load_before_and_after_importing_the_package(tmp_path):
    for head in ("cls", "mha"):
        tiny.classifier(head=head).save_pretrained(tmp_path / head)
    result, _ = as_downloader(
        """
        from transformers import AutoModelForSequenceClassification as Auto
        load = lambda: [Auto.from_pretrained(f"{root}/{head}", trust_remote_code=True) for head in ("cls", "mha")]
        models = load()
        for name in [name for name, module in sys.modules.items() if module is None and "maxpoolbert" in name]:
            del sys.modules[name]
        from maxpoolbert import MaxPoolBertForSequenceClassification as Installed
        models += load() + [Installed.from_pretrained(f"{root}/cls")]
        result = [model.config.head for model in models]
        """,
        root=tmp_path,
    )
    assert result == ["cls", "mha", "cls", "mha", "cls"]


def test_pipeline_takes_an_installed_model_without_complaint(caplog):
    transformers.logging.enable_propagation()
    classify = transformers.pipeline("text-classification", tiny.classifier(), tokenizer=tiny.tokenizer())
    assert classify("a good film " * 100)[0]["label"].startswith("LABEL_")
    assert "not supported" not in caplog.text


def test_a_new_last_layer_drops_the_old_ones_calibration(tmp_path):
    tiny.classifier(logit_scale=9.0, logit_offset=[1, 2, 3]).save_pretrained(tmp_path)
    config = Classifier.from_pretrained(tmp_path, num_labels=5, ignore_mismatched_sizes=True).config
    assert (config.logit_scale, config.logit_offset) == (1, None)
