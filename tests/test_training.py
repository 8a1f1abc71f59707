"""Trainer's loop as a run sets it up."""

import json
import shutil
from unittest import mock

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import Trainer, TrainingArguments

import maxpoolbert
from maxpoolbert import MaxPoolBertForSequenceClassification, UserError
from maxpoolbert.training import fitting
from maxpoolbert.training.arguments import has_native_bf16, training_arguments
from maxpoolbert.training.callbacks import TimedCheckpoints
from maxpoolbert.training.folder import OutputFolder


def weights(folder):
    return load_file(folder / "model.safetensors")


@pytest.fixture(scope="module")
def old_names_backbone(tmp_path_factory):
    """Stored as bert-base-uncased is, with `gamma` and `beta`."""
    folder = tiny.save_backbone(tmp_path_factory.mktemp("old"))
    renamed = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): tensor
        for name, tensor in weights(folder).items()
    }
    save_file(renamed, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def test_the_defaults_learn_and_leave_a_whole_checkpoint(train, reviews):
    result = train(reviews, max_steps=-1)
    assert result.scores["eval_accuracy"] > 0.9
    names = {path.name for path in result.output_dir.iterdir() if not path.name.startswith(".")}
    assert names - {name for name in names if name.endswith("_maxpoolbert.py")} == {
        *("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"),
        *("README.md", "all_results.json", "report.html"),
    }
    assert json.loads((result.output_dir / "config.json").read_text())["id2label"] == {"0": "negative", "1": "positive"}
    assert f'from_pretrained("{result.output_dir}", trust_remote_code=True)' in result.summary


def test_with_no_data_it_trains_on_the_sample_and_says_so(train, capsys):
    scores = train().scores
    assert scores["train_samples"] + scores["eval_samples"] == 360
    assert "bundled sample: model-written and model-labelled" in capsys.readouterr().err


@pytest.mark.parametrize("bf16", [False, True])
def test_a_seed_repeats_its_run(train, reviews, tmp_path, bf16):
    first, second, other = (
        weights(train(reviews, seed=seed, bf16=bf16, output_dir=tmp_path / name).output_dir)
        for name, seed in [("first", 1), ("second", 1), ("other", 2)]
    )
    assert_close(first, second, atol=0, rtol=0)
    assert {tensor.dtype for tensor in first.values()} == {torch.float32}
    assert not torch.equal(first["classifier.key.weight"], other["classifier.key.weight"])


def test_accumulation_gives_the_gradient_of_the_whole_batch(tmp_path):
    def step(size, steps):
        model = tiny.classifier()
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0
        inputs = tiny.batch(model, lengths=range(2, 34))
        rows = [{name: ids[row] for name, ids in inputs.items()} | {"labels": row % 3} for row in range(32)]
        settings = {"per_device_train_batch_size": size, "gradient_accumulation_steps": steps, "save_strategy": "no"}
        arguments = TrainingArguments(tmp_path, max_steps=1, optim="sgd", learning_rate=1, max_grad_norm=0, **settings)
        Trainer(model, arguments, train_dataset=rows).train()
        return model.state_dict()

    assert_close(step(8, 4), step(32, 1))


def test_training_only_seen_embedding_rows_gives_the_dense_model(train, reviews, backbone, tmp_path, monkeypatch):
    flags = {"recipe": "standard", "learning_rate": 1e-3, "adam_epsilon": 1e-4}
    sparse = weights(train(reviews, output_dir=tmp_path / "sparse", **flags).output_dir)
    monkeypatch.setattr(fitting, "train_only_seen_tokens", lambda *_: None)
    assert_close(sparse, weights(train(reviews, **flags).output_dir))
    name = "embeddings.word_embeddings.weight"
    moved = (sparse[f"backbone.{name}"] != weights(backbone)[name]).any(1)
    assert moved[tiny.VOCABULARY.index("good")]
    assert not moved[tiny.VOCABULARY.index("spare")]


@pytest.mark.parametrize(
    "flags", [{"recipe": "standard"}, {"recipe": "auto"}, {"use_lora": True, "lora_dropout": 0.1}], ids=str
)
def test_an_interrupted_run_resumes_to_the_same_weights(flags, train, reviews, old_names_backbone, tmp_path, capsys):
    flags = {"model_name_or_path": old_names_backbone, "max_steps": 27, "learning_rate": 1e-3, **flags}
    flags["validation"] = reviews  # With a split of its own, a run may keep its starting point.
    unbroken = train(reviews, output_dir=tmp_path / "unbroken", **flags)

    def interrupt(self, args, state, control, **_):
        if state.global_step == 20:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TimedCheckpoints, "seconds", 0)
        patch.setattr(TimedCheckpoints, "on_pre_optimizer_step", interrupt)
        train(reviews, save_total_limit=1, **flags)
    shutil.copytree(tmp_path / "out/checkpoint-20", tmp_path / "out/checkpoint-25")
    (tmp_path / "out/checkpoint-25/trainer_state.json").write_text('{"glob')  # A kill during a save leaves this.
    with pytest.raises(UserError, match="other flags or data"):
        train(reviews, save_total_limit=1, seed=7, **flags)

    resumed = train(reviews, save_total_limit=1, **flags)
    assert f"Resuming from {tmp_path / 'out/checkpoint-20'}" in capsys.readouterr().err
    assert_close(weights(resumed.output_dir), weights(unbroken.output_dir), atol=0, rtol=0)
    assert not list(resumed.output_dir.glob("checkpoint-*"))


def test_the_best_model_equals_its_checkpoint(train, reviews, old_names_backbone):
    # The worst loss is the "best" here, so that it is not the last checkpoint.
    flags = {"load_best_model_at_end": True, "eval_steps": 4, "greater_is_better": True, "learning_rate": 1e-3}
    folder = train(reviews, model_name_or_path=old_names_backbone, recipe="standard", max_steps=12, **flags).output_dir
    best = json.loads((folder / "checkpoint-12/trainer_state.json").read_text())["best_global_step"]
    assert best < 12
    assert_close(weights(folder), weights(folder / f"checkpoint-{best}"), atol=0, rtol=0)


@pytest.mark.parametrize("use_lora", [False, True])
def test_a_start_that_fine_tuning_spoils_is_kept_unless_the_rows_are_the_users(train, reviews, tmp_path, use_lora):
    flags = {"learning_rate": 5.0, "use_lora": use_lora}
    assert train(reviews, **flags).scores["eval_accuracy"] > 0.9
    assert train(reviews, validation=reviews, output_dir=tmp_path / "given", **flags).scores["eval_accuracy"] < 0.7


def test_collapse_is_reported(train, reviews, tmp_path):
    blind = tiny.save_backbone(tmp_path / "blind")
    save_file({name: tensor * 0 for name, tensor in weights(blind).items()}, blind / "model.safetensors")
    assert "collapsed" in train(reviews, model_name_or_path=blind).summary


@pytest.mark.parametrize("flags", [{}, {"logging_strategy": "no", "eval_strategy": "no"}])
def test_a_nan_loss_stops_the_run(train, reviews, tmp_path, flags):
    with pytest.raises(UserError, match="diverged"):
        train(reviews, learning_rate=1e30, **flags)
    assert not (tmp_path / "out/model.safetensors").exists()


def test_a_finished_model_is_replaced_only_when_asked(train, reviews):
    folder = train(reviews, use_lora=True).output_dir
    before = weights(folder)
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="--overwrite_output_dir"):
        train(reviews)
    with pytest.raises(UserError, match="diverged"):
        train(reviews, overwrite_output_dir=True, learning_rate=1e30)
    assert_close(weights(folder), before)
    train(reviews, overwrite_output_dir=True, head="mean")
    assert "classifier.key.weight" not in weights(folder)
    assert not list(folder.glob("adapter/*"))
    assert (folder / "notes.txt").read_text() == "mine"


def test_a_users_own_readme_is_not_replaced(train, reviews, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(UserError, match=r"already holds README\.md"):
        train(reviews, output_dir=tmp_path)


def test_two_runs_cannot_share_a_folder(train, reviews, tmp_path):
    with OutputFolder(tmp_path / "out").locked(), pytest.raises(UserError, match="Another run"):
        train(reviews)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_lora_needs_no_further_flag_and_its_adapter_loads(family, train, reviews, tmp_path):
    backbone = tiny.save_backbone(tmp_path / "backbone", family)
    flags = {"use_lora": True, "validation": reviews, "lora_rank": 2, "learning_rate": 1e-2}
    flags["activation_checkpointing"] = family not in ("mpnet", "albert")  # transformers has none for these.
    folder = train(reviews, model_name_or_path=backbone, **flags).output_dir
    adapter = load_file(folder / "adapter/adapter_model.safetensors")
    assert not [name for name in adapter if "classifier" in name and "lora" in name]
    assert all(tensor.any() for name, tensor in adapter.items() if "lora_B" in name)
    assert not (folder / "adapter_config.json").exists()
    assert not (folder / "adapter/config.json").exists()

    merged = MaxPoolBertForSequenceClassification.from_pretrained(folder)
    inputs = tiny.batch(merged)
    torch.manual_seed(99)
    for place in (folder, folder / "adapter"):
        assert_close(maxpoolbert.load_adapter(place)(**inputs).logits, merged(**inputs).logits, atol=1e-3, rtol=1e-4)


def test_bf16_is_the_default_where_it_is_native_and_a_flag_wins(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    assert training_arguments(str(tmp_path), {}, {"use_cpu": True}).bf16 == has_native_bf16(use_cpu=True)
    assert not training_arguments(str(tmp_path), {}, {"bf16": False}).bf16
    assert training_arguments(str(tmp_path), {"learning_rate": 1.0}, {"learning_rate": 0.5}).learning_rate == 0.5


def test_scoring_leaves_other_runs_files_alone(train, reviews, tmp_path):
    folder = train(reviews).output_dir
    report = (folder / "report.html").read_bytes()
    scoring = {"validation": reviews, "model_name_or_path": folder, "do_eval": True}
    train(**scoring)
    assert (folder / "report.html").read_bytes() == report
    assert {"train_loss", "eval_loss"} <= json.loads((folder / "all_results.json").read_text()).keys()
    with pytest.raises(UserError, match="already holds another model"):
        train(output_dir=train(reviews, output_dir=tmp_path / "other").output_dir, **scoring)
    with pytest.raises(UserError, match="cannot replace the backbone"):
        train(reviews, model_name_or_path=folder, use_lora=True, overwrite_output_dir=True)


def test_trained_weights_survive_an_interrupt_during_scoring(train, reviews, tmp_path, monkeypatch):
    monkeypatch.setattr("maxpoolbert.training.scoring.run_model", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        train(reviews)
    assert maxpoolbert.predict(tmp_path / "out", ["a good great film"])[0]["prediction"] == "positive"
