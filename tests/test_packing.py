"""The padding-free path and the CPU kernels against the stock forward."""

import platform
import statistics
from unittest import mock

import processes
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from scipy import stats
from tiny import logits_and_gradients, stock_twin
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

import kernels_maxpoolbert as kernels
import layout_maxpoolbert as layout
import packing_maxpoolbert as packing
from configuration_maxpoolbert import HEADS


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    family=st.sampled_from(tiny.PACKED_FAMILIES),
    head=st.sampled_from(list(HEADS)),
    lengths=st.lists(st.integers(1, 90), min_size=1, max_size=7),
    side=st.sampled_from(["left", "right"]),
    hole_share=st.sampled_from([0, 0.3]),
    group_cost=st.sampled_from([0, 2_000, 10**9]),
    training=st.booleans(),
)
def test_logits_and_gradients_equal_the_stock_forward(family, head, lengths, side, hole_share, group_cost, training):
    model = tiny.classifier(family, head=head).train(training)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 1e-12  # Takes the training branches, and drops nothing.
    inputs = tiny.batch(model, lengths, side)
    inputs["attention_mask"] *= torch.rand(inputs["input_ids"].shape) >= hole_share
    inputs["token_type_ids"] = torch.randint_like(inputs["input_ids"], 2)
    expected = logits_and_gradients(stock_twin(model), inputs)
    with mock.patch.object(layout, "_GROUP_COST", group_cost):
        assert_close(logits_and_gradients(model, inputs), expected, atol=5e-5, rtol=1e-3)


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(
    family=st.sampled_from(tiny.PACKED_FAMILIES),
    head=st.sampled_from(list(HEADS)),
    lengths=st.lists(st.integers(1, 50), min_size=1, max_size=7),
    filled_share=st.sampled_from([0, 0.4, 1]),
)
def test_the_layout_of_a_cuda_graph_equals_the_stock_forward(family, head, lengths, filled_share):
    model = tiny.classifier(family, head=head)
    inputs = tiny.batch(model, lengths, extra=5)
    inputs["attention_mask"][:, 2] = 0
    expected, real = logits_and_gradients(stock_twin(model), inputs), int(inputs["attention_mask"].sum())
    model.token_capacity = real + int(filled_share * (inputs["input_ids"].numel() - real))
    assert_close(logits_and_gradients(model, inputs), expected, atol=5e-5, rtol=1e-3)


@pytest.mark.parametrize("family", tiny.PACKED_FAMILIES)
@torch.no_grad()
def test_hidden_states_equal_the_backbones_own_with_holes(family):
    model = tiny.classifier(family, head="cls")
    inputs = tiny.batch(model, lengths=[50, 20] * 35)  # Enough tokens for the feed-forward block to run in parts.
    inputs["attention_mask"][:, 4:7] = 0
    real = inputs["attention_mask"][..., None]
    expected = [layer * real for layer in model.backbone(**inputs, output_hidden_states=True).hidden_states]
    assert packing.packable_layers(model.backbone)
    assert_close(list(model(**inputs, output_hidden_states=True).hidden_states), expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("head", ["max_seq_mha", "cls"])
@pytest.mark.parametrize("extra", [0, 3])
@torch.no_grad()
def test_a_large_batch_of_one_length_equals_the_stock_forward(head, extra):
    model = tiny.classifier(head=head)
    inputs = tiny.batch(model, lengths=[45] * 30, extra=extra)
    with mock.patch.object(layout, "_GROUP_SCORES", 50_000):
        assert_close(model(**inputs).logits, stock_twin(model)(**inputs).logits, atol=5e-5, rtol=1e-3)


@pytest.mark.parametrize(("head", "last_rows"), [("max_seq_mha", 27), ("cls", 4), ("max_cls", 4)])
def test_no_work_on_padding_or_on_rows_that_the_head_ignores(head, last_rows):
    model, rows = tiny.classifier(head=head), []
    for layer in model.backbone.encoder.layer:
        layer.intermediate.dense.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    model(**tiny.batch(model))
    assert rows == [27, 27, 27, last_rows]


@pytest.mark.parametrize("head", ["max_seq_mha", "cls"])
def test_the_rows_that_round_up_a_large_batch_change_nothing(head):
    model, rows = tiny.classifier(head=head), []
    inputs = tiny.batch(model, lengths=[50, 41, 33, 50, 47, 46])
    expected = logits_and_gradients(stock_twin(model), inputs)
    model.backbone.encoder.layer[0].intermediate.dense.register_forward_pre_hook(lambda _, x: rows.append(len(x[0])))
    assert_close(logits_and_gradients(model, inputs), expected, atol=5e-5, rtol=1e-3)
    assert rows == [272]


def test_float32_training_does_not_keep_the_activations_output():
    model, kept = tiny.classifier().train(), []
    activation = model.backbone.encoder.layer[0].intermediate.intermediate_act_fn
    activation.register_forward_hook(lambda _, __, output: kept.append(StorageWeakRef(output.untyped_storage())))
    logits = model(**tiny.batch(model)).logits
    assert logits.requires_grad
    assert kept[0].expired()


def test_the_maximum_has_torchs_gradient_ties_included():
    first, second = (torch.randint(3, (50,), generator=torch.Generator().manual_seed(seed)) for seed in (0, 1))
    inputs, weights = (first.float().requires_grad_(), second.float().requires_grad_()), torch.arange(50.0)
    gradients = [torch.autograd.grad(kernel(*inputs), inputs, weights) for kernel in (kernels.maximum, torch.maximum)]
    assert_close(*gradients)


def test_calls_that_packing_cannot_serve_give_the_same_logits():
    model = tiny.classifier(attn_implementation="eager")
    inputs = tiny.batch(model)
    expected = model(**inputs).logits
    with_attentions = model(**inputs, output_attentions=True)
    assert_close(with_attentions.logits, expected)
    assert [layer.shape for layer in with_attentions.attentions] == [(4, 4, 14, 14)] * 4
    embedded = model.get_input_embeddings()(inputs["input_ids"])
    assert_close(model(inputs_embeds=embedded, attention_mask=inputs["attention_mask"]).logits, expected)
    assert_close(model(**inputs, position_ids=torch.arange(14)[None]).logits, expected)
    assert_close(torch.compile(model, backend="eager")(**inputs).logits, expected)


def test_lora_gradients_equal_the_stock_forward():
    model = tiny.classifier()
    config = LoraConfig(task_type="SEQ_CLS", target_modules=["query", "dense"], init_lora_weights=False)
    model = get_peft_model(model, config).eval()
    inputs = tiny.batch(model)
    assert_close(logits_and_gradients(model, inputs), logits_and_gradients(stock_twin(model), inputs))


@pytest.mark.parametrize("autocast", [False, True])
def test_checkpointing_recomputes_with_the_same_dropout(autocast):
    results, calls = [], []
    for checkpointing in (False, True):
        model = tiny.classifier().train()
        if checkpointing:
            model.activation_checkpointing_enable()
        model.backbone.encoder.layer[0].output.dense.register_forward_pre_hook(lambda *_: calls.append(1))
        with torch.autocast("cpu", enabled=autocast):
            loss = model(**tiny.batch(model), labels=torch.tensor([0, 1, 2, 0])).loss
        loss.backward()
        results.append([parameter.grad for parameter in model.parameters()])
    assert len(calls) == 1 + 2
    assert_close(*results)


def test_autocast_stays_near_float32():
    model = tiny.classifier()
    inputs = tiny.batch(model)
    with torch.autocast("cpu"):
        logits = model(**inputs).logits
    assert_close(logits, model(**inputs).logits, atol=0.05, rtol=0)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_masks_are_independent_draws_at_the_right_rate(rate):
    torch.manual_seed(0)
    output = kernels.dropout(torch.ones(999, 401), rate)
    dropped = (output == 0).flatten()
    assert output.max().item() == pytest.approx(1 / (1 - rate), rel=1e-4)
    assert stats.binomtest(int(dropped.sum()), len(dropped), rate).pvalue > 0.001
    for lag in (1, 2, 3, 4, 401):
        assert abs(stats.pearsonr(dropped[lag:].float(), dropped[:-lag].float()).statistic) < 0.006
    assert not torch.equal(kernels.dropout(torch.ones(999, 401), rate), output)
    torch.manual_seed(0)
    assert torch.equal(kernels.dropout(torch.ones(999, 401), rate), output)


def test_onednn_linear_has_the_gradients_of_linear(monkeypatch):
    monkeypatch.setattr(kernels, "amd_vectors", lambda: "AVX512" if torch.backends.mkldnn.is_available() else None)
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(3, 7, 5), (4, 5), (4,)]]
    outputs = [function(*inputs) for function in (kernels.linear, torch.nn.functional.linear)]
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(output.square().sum(), inputs) for output in outputs))


@pytest.mark.parametrize(
    ("vectors", "rows", "width", "learns", "is_used"),
    [
        ("AVX512", 300, 8, True, True),
        ("AVX2", 256, 768, False, True),
        ("AVX2", 257, 768, False, False),
        ("AVX2", 20, 384, False, False),
        ("AVX2", 20, 768, True, False),
        (None, 20, 768, False, False),
    ],
)
def test_onednn_serves_only_the_products_that_it_is_faster_at(vectors, rows, width, learns, is_used, monkeypatch):
    monkeypatch.setattr(kernels, "amd_vectors", lambda: vectors)
    monkeypatch.setattr(kernels, "_onednn_product", product := mock.Mock(wraps=torch.nn.functional.linear))
    with torch.set_grad_enabled(learns):
        kernels.linear(torch.ones(1, rows, width), torch.ones(width, width))
    assert product.called == is_used


@pytest.mark.parametrize("learns", [True, False])
@pytest.mark.parametrize("broken", [mock.Mock(side_effect=AttributeError), lambda rows, *_: rows])
def test_a_torch_without_the_private_operator_gives_the_same_logits(broken, learns, monkeypatch):
    monkeypatch.setattr(kernels, "_SMALLEST_PRODUCT", 1)
    monkeypatch.setattr(kernels, "_LEAST_AVX2_WIDTH", 1)
    model = tiny.classifier()
    inputs = tiny.batch(model)
    expected = model(**inputs).logits
    monkeypatch.setattr(kernels, "_onednn_product", broken)
    monkeypatch.setattr(kernels, "amd_vectors", kernels.amd_vectors.__wrapped__)
    with torch.set_grad_enabled(learns):
        assert_close(model(**inputs).logits, expected)


def test_a_default_device_does_not_reach_the_hosts_indices():
    model = tiny.classifier()
    inputs = tiny.batch(model)
    expected = model(**inputs).logits
    with torch.device("meta"):
        logits = model(**inputs).logits
    assert_close(logits, expected)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It rests on glibc's moving thresholds.")
def test_a_batch_reuses_the_memory_of_the_one_before():
    code = """
import resource, tiny, torch
config = tiny.MaxPoolBertConfig(tiny.backbone_config(hidden_size=256, intermediate_size=1024))
model = tiny.MaxPoolBertForSequenceClassification(config).eval()
with torch.inference_mode():
    for _ in range(12):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        model(torch.full((32, 30), 7))
        print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""
    page_faults = [*map(int, processes.python("-c", code, cwd=processes.ROOT / "tests").stdout.split())]
    assert statistics.median(page_faults) < 1000
