"""The parts of the `auto` recipe, in a run and in a user's own Trainer."""

import copy

import datasets
import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import toy_data
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import Trainer

import maxpoolbert
from maxpoolbert import MaxPoolBertForSequenceClassification, UserError, recipe_trainer
from maxpoolbert.data.columns import ColumnChoice
from maxpoolbert.data.own import load_own
from maxpoolbert.forward import run_model
from maxpoolbert.report.scores import is_clearly_better
from maxpoolbert.tokens import pad, tokenize
from maxpoolbert.training import frozen, recipes
from maxpoolbert.training.lora import add_lora
from maxpoolbert.training.matching import shared_tokens
from maxpoolbert.training.probe import learn_from_new_rows, names_as_texts, start_from_probe, whitening
from maxpoolbert.training.recipes import choose_recipe


def moved_layers(folder, backbone):
    before, after = (load_file(place / "model.safetensors") for place in (backbone, folder))
    moved = [name for name in before if not torch.equal(before[name], after.get(f"backbone.{name}", before[name]))]
    return {name.split(".")[2] if "layer" in name else "embeddings" for name in moved}


@pytest.mark.parametrize(
    ("flags", "moved"),
    [
        ({}, {"1", "2", "3"}),
        ({"frozen_layers": 3, "head": "cls"}, {"3"}),
        ({"frozen_layers": 0}, {"embeddings", *"0123"}),
    ],
)
def test_the_lower_layers_stay_as_they_were(train, reviews, backbone, flags, moved):
    assert moved_layers(train(reviews, validation=reviews, **flags).output_dir, backbone) == moved


def test_the_layers_that_the_head_pools_cannot_be_frozen(train, reviews):
    with pytest.raises(UserError, match="--frozen_layers from 0 to 1"):
        train(reviews, frozen_layers=2)


@pytest.mark.parametrize("family", tiny.PACKED_FAMILIES)
@pytest.mark.parametrize("head", ["max_seq_mha", "cls"])
def test_known_states_give_what_the_frozen_layers_give(family, head):
    model, generator = tiny.classifier(family, head=head, window_size=30), np.random.default_rng(0)
    rows = [{"input_ids": generator.integers(5, 30, length)} for length in (70, 9, 31, 30, 2, 64, 25, 45, 13)]
    frozen.freeze_lower_layers(model.backbone, 1)
    known = frozen.compute_frozen_layers(model.train(), 1, rows[:-1], progress=False)
    calls = []
    model.backbone.embeddings.register_forward_hook(lambda *_: calls.append(1))
    for chosen, runs_embeddings in [(rows[:-1], False), (rows[1:2], False), (rows, True)]:
        batch = pad(chosen, model.config.backbone_config.pad_token_id)
        batch = {name: torch.from_numpy(ids) for name, ids in batch.items()}
        model.known_states = None
        expected = model.eval()(**batch).logits
        model.known_states, calls[:] = known, []
        assert_close(model(**batch).logits, expected)
        assert bool(calls) == runs_embeddings
    assert len(model(**batch, output_hidden_states=True).hidden_states) == 5


def test_a_set_beyond_the_memory_budget_trains_to_the_same_model(train, reviews, tmp_path, monkeypatch):
    flags = {"validation": reviews, "adam_epsilon": 1e-3}
    cached = train(reviews, output_dir=tmp_path / "cached", **flags).scores
    monkeypatch.setattr(frozen, "_BUDGET_BYTES", 0)
    assert train(reviews, **flags).scores["train_loss"] == pytest.approx(cached["train_loss"], rel=1e-3)


def test_shared_tokens_are_those_on_both_sides_of_one_row():
    ids = torch.tensor([[2, 7, 8, 7, 1, 3, 3, 8, 9, 1, 3], [2, 9, 3, 7, 7, 3, 0, 0, 0, 0, 0]])
    assert shared_tokens(ids, ids > 4, 3).int().tolist() == [[0, 0, 1, 0, 0, 0, 0, 1, 0, 0, 0], [0] * 11]


@pytest.mark.parametrize("flags", [{"head": "cls"}, {"use_lora": True}, {"label_smoothing_factor": 0.1}], ids=str)
def test_pairs_have_a_matching_loss_that_scores_leave_out(train, glue_dir, tmp_path, flags):
    flags = {"task_name": "rte", "data_dir": glue_dir, "learning_rate": 0.0, "max_steps": 1, **flags}
    with_it, without = train(**flags).scores, train(matching_loss=False, output_dir=tmp_path / "off", **flags).scores
    assert with_it["train_loss"] > without["train_loss"] + 0.2
    assert with_it["eval_loss"] == without["eval_loss"]


@pytest.mark.parametrize(
    ("names", "texts"),
    [
        (["card_arrival", "lostCard", "退款"], ["card arrival", "lost Card", "退款"]),
        *((names, []) for names in (["0", "1"], ["LABEL_0", "LABEL_1"], ["A", "B"], ["-1", "1.0"])),
    ],
)
def test_class_names_are_examples_where_they_are_words(names, texts):
    assert [*names_as_texts(dict(enumerate(names))).values()] == texts


@pytest.mark.parametrize(("gap", "damped"), [(20, True), (0, False)])
def test_whitening_damps_what_varies_within_classes_that_stand_apart(gap, damped):
    torch.manual_seed(0)
    classes, features = torch.arange(400) % 2 * 5, torch.randn(400, 8)
    features[:, 0] += gap * (classes > 0)
    features[:, 1] *= 6
    matrix = whitening(features, classes)
    assert (matrix[1, 1] / matrix[0, 0]).item() == pytest.approx(0.45 if damped else 1, abs=0.05)
    assert_close((features @ matrix).var(0).sum(), features.var(0).sum())


@pytest.mark.parametrize("classes", [[0, 1, 2], [0, 0, 1], [0, 0, 0]])
def test_copies_lone_rows_and_nan_are_not_whitened(classes):
    for scale in (1, torch.nan):
        assert_close(whitening(torch.eye(4)[classes] * scale, torch.tensor(classes)), torch.eye(4))


def test_a_class_is_found_by_its_name_and_then_learns_from_new_rows():
    model, tokenizer = tiny.classifier(id2label={0: "good", 1: "bad", 2: "film"}), tiny.tokenizer()
    trained, new = (
        tokenize(tokenizer, [(text,) for text in texts])[0] for texts in (["nice", "poor"] * 3, ["a j"] * 3)
    )
    start_from_probe(model, tokenizer, trained, np.array([0, 1] * 3), progress=False)
    assert run_model(model, tokenize(tokenizer, [("film",)])[0]).argmax() == 2
    before, least_likely = torch.from_numpy(run_model(model, trained)).softmax(1), run_model(model, new).argmin(1)
    learn_from_new_rows(model, trained, new, least_likely)
    assert run_model(model, new).argmax(1).tolist() == least_likely.tolist()
    assert_close(torch.from_numpy(run_model(model, trained)).softmax(1), before, atol=0.15, rtol=0)


@pytest.mark.parametrize(("width", "depth", "rate", "frozen_layers"), [(384, 6, 2e-4, 2), (768, 12, 5e-5, 4)])
def test_the_documented_settings(width, depth, rate, frozen_layers):
    with torch.device("meta"):
        config = maxpoolbert.MaxPoolBertConfig(tiny.backbone_config(hidden_size=width, num_hidden_layers=depth))
        model = MaxPoolBertForSequenceClassification(config)
    small, large = (choose_recipe("auto", model, [20] * rows, {}, lora=False, pairs=False) for rows in (3_000, 99_000))
    assert (small.arguments["learning_rate"], small.arguments["num_train_epochs"]) == (rate, 4)
    assert (small.frozen_layers, large.frozen_layers, large.arguments["num_train_epochs"]) == (frozen_layers, 0, 2)


@pytest.mark.parametrize(("classes", "compares"), [(3, True), (20, False)])
def test_two_fields_with_many_classes_start_like_one_text(classes, compares):
    recipe = choose_recipe("auto", tiny.classifier(num_labels=classes), [20] * 99, {}, lora=False, pairs=True)
    assert (recipe.matching_loss, recipe.starts_from_probe) == (compares, not compares)


@pytest.mark.parametrize("use_lora", [False, True])
def test_scarce_rows_are_learned_from_after_they_are_scored(train, reviews, tmp_path, monkeypatch, use_lora):
    reused = train(reviews, output_dir=tmp_path / "reused", use_lora=use_lora)
    monkeypatch.setattr(recipes, "_FEW_A_CLASS", 0)
    plain = train(reviews, use_lora=use_lora)
    assert reused.scores["eval_loss"] == plain.scores["eval_loss"]
    first, second = (load_file(result.output_dir / "model.safetensors") for result in (reused, plain))
    changed = {name for name in first if not torch.equal(first[name], second[name])}
    assert changed == {"classifier.projection.weight", "classifier.projection.bias"}
    assert "learned from them too" in (reused.output_dir / "README.md").read_text()


def test_a_run_that_ruins_its_start_saves_the_start(train, reviews, backbone):
    result = train(reviews, learning_rate=1.0)
    assert result.scores["eval_accuracy"] > 0.9
    assert moved_layers(result.output_dir, backbone) == set()
    assert "its starting point" in (result.output_dir / "report.html").read_text()


@pytest.mark.parametrize(
    ("rows", "won", "lost", "is_clear"),
    [
        (3, 1, 0, False),
        (26, 2, 0, False),
        (26, 6, 0, True),
        (300, 14, 10, False),
        (300, 20, 6, True),
        (50, 0, 9, False),
    ],
)
def test_a_lead_on_the_validation_rows_must_exceed_chance(rows, won, lost, is_clear):
    task, labels = load_own({"train": pd.DataFrame(toy_data.reviews(20))}, ColumnChoice()), np.arange(rows) % 2
    wrong_at_end, wrong_at_start = np.arange(rows)[::-1] < lost, np.arange(rows) < won
    assert is_clearly_better(task, labels, labels ^ wrong_at_end, labels ^ wrong_at_start) == is_clear


def test_a_limit_on_the_training_rows_holds(train, reviews):
    assert "learned from them" not in (train(reviews, max_train_samples=10).output_dir / "README.md").read_text()


def own_rows(labels, second_texts=None):
    texts = [row["text"] for row in toy_data.reviews(len(labels))]
    pairs = zip(texts, second_texts or [None] * len(texts), labels, strict=True)
    return [{**tiny.tokenizer()(text, second), "label": label} for text, second, label in pairs]


def test_a_loaded_head_is_kept_and_layers_that_are_thawed_learn(tmp_path):
    tiny.classifier().save_pretrained(tmp_path)
    model = MaxPoolBertForSequenceClassification.from_pretrained(tmp_path)
    before = copy.deepcopy(model.state_dict())
    trainer = recipe_trainer(model, tiny.tokenizer(), own_rows([0, 1, 2] * 4), output_dir=tmp_path, max_steps=2)
    assert_close(model.state_dict(), before)
    model.requires_grad_(True)
    trainer.train()
    lowest = "backbone.encoder.layer.0.output.dense.weight"
    assert not torch.equal(model.state_dict()[lowest], before[lowest])


def test_a_regression_head_is_kept_for_its_own_target_and_restarted_for_a_skewed_one(tmp_path):
    model, seconds = tiny.classifier(num_labels=1), ["", *["a film"] * 11]
    model.is_fine_tuned = True
    rows = tokenize(tiny.tokenizer(), [*zip((row["text"] for row in toy_data.reviews(12)), seconds, strict=True)])[0]
    values = run_model(model, rows)[:, 0].tolist()
    trainer = recipe_trainer(model, tiny.tokenizer(), own_rows(values, seconds), output_dir=tmp_path)
    assert model.config.logit_offset is None
    assert "compute_loss" in vars(trainer)  # One empty text does not make these single texts.
    recipe_trainer(model, tiny.tokenizer(), own_rows([1.0] * 11 + [12e3], seconds), output_dir=tmp_path)
    assert run_model(model, rows) == pytest.approx(1001, abs=1)
    with pytest.raises(UserError, match="Standardise"):
        recipe_trainer(add_lora(model, rank=2, alpha=2, dropout=0), tiny.tokenizer(), own_rows([500.0, 900.0]))


@pytest.mark.parametrize("family", ["mpnet", "deberta-v2", "modernbert"])
def test_backward_stops_above_the_frozen_layers(family):
    model = tiny.classifier(family)
    frozen.freeze_lower_layers(model.backbone, 1)
    states = model(**tiny.batch(model), output_hidden_states=True).hidden_states
    assert [layer.requires_grad for layer in states] == [False, False, True, True, True]


@pytest.mark.parametrize("padding", [False, "max_length"])
def test_a_users_own_trainer_gets_the_recipe(backbone, tmp_path, padding):
    class Mine(Trainer):
        pass

    tokenizer = tiny.tokenizer()
    data = datasets.Dataset.from_list(toy_data.reviews(64)).map(
        lambda row: {**tokenizer(row["text"], padding=padding), "y": int(row["label"] == "positive")}
    )
    data = data.remove_columns("label").rename_column("y", "label")
    model = MaxPoolBertForSequenceClassification.from_backbone(backbone, num_labels=2)
    lowest = copy.deepcopy(model.backbone.encoder.layer[0].state_dict())
    trainer = recipe_trainer(model, tokenizer, data, trainer_class=Mine, output_dir=tmp_path, max_steps=3, bf16=False)
    assert (type(trainer), trainer.args.learning_rate, trainer.args.max_steps) == (Mine, 2e-4, 3)
    assert (trainer.predict(data).predictions.argmax(1) == np.array(data["label"])).mean() > 0.9
    with model.backbone.embeddings.register_forward_hook(lambda *_: pytest.fail("The frozen layers ran again.")):
        trainer.train()
    assert_close(model.backbone.encoder.layer[0].state_dict(), lowest)
    assert model.known_states is None
    with pytest.raises(UserError, match="input_ids"):
        recipe_trainer(model, tokenizer, toy_data.reviews(4))
