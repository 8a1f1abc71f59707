"""What only a GPU can show."""

from unittest import mock

import pytest
import tiny
import torch
import toy_data
from safetensors.torch import load_file
from torch.testing import assert_close

from configuration_maxpoolbert import HEADS
from maxpoolbert.training.callbacks import TimedCheckpoints

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def weights(result):
    return load_file(result.output_dir / "model.safetensors")


@pytest.fixture
def replays():
    graph = torch.cuda.CUDAGraph
    with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay:
        yield replay


@pytest.mark.parametrize("lengths", [(9, 3, 100), (9, 3, 40), (12, 12)])
@pytest.mark.parametrize("head", HEADS)
def test_a_gpu_gives_the_logits_and_gradients_of_the_stock_forward_on_a_cpu(head, lengths):
    model = tiny.classifier(head=head)
    model.config.backbone_config.num_attention_heads = 1  # A head size that FlashAttention takes.
    model = type(model)(model.config).eval()
    inputs = tiny.batch(model, lengths, side="left")
    expected = tiny.logits_and_gradients(tiny.stock_twin(model), inputs)
    inputs = {name: values.cuda() for name, values in inputs.items()}
    assert_close(tiny.logits_and_gradients(model.cuda(), inputs), expected, atol=1e-4, rtol=1e-3, check_device=False)
    model.zero_grad()
    with torch.autocast("cuda", dtype=torch.bfloat16):
        assert_close(tiny.logits_and_gradients(model, inputs), expected, atol=0.1, rtol=0.1, check_device=False)


@pytest.mark.parametrize("flags", [{"bf16": True}, {"bf16": True, "use_lora": True}, {"fp16": True}])
def test_replayed_steps_learn_in_half_precision(train, reviews, replays, flags):
    result = train(reviews, recipe="standard", max_steps=60, learning_rate=2e-3, **flags)
    assert result.scores["eval_accuracy"] > 0.8
    assert replays.call_count > 40


@pytest.mark.parametrize(
    "flags",
    [
        {"recipe": "standard", "head": "cls", "label_smoothing_factor": 0.1},
        {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 4},
        {"use_lora": True, "dataloader_num_workers": 1},
        {"window_size": 13, "per_device_train_batch_size": 4},  # Some batches hold a longer row, and are not replayed.
        {"task_name": "mrpc"},
        {"task_name": "stsb"},
    ],
)
def test_replayed_steps_train_the_model_that_plain_steps_do(train, reviews, glue_dir, replays, tmp_path, flags):
    backbone = tiny.save_backbone(tmp_path / "backbone", hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    data = {"data_dir": glue_dir} if "task_name" in flags else {"train_file": reviews, "validation_file": reviews}
    # Adam's usual epsilon would turn rounding noise in a zero gradient into a whole step.
    flags = (
        flags | data | {"model_name_or_path": backbone, "max_steps": 24, "learning_rate": 3e-4, "adam_epsilon": 1e-4}
    )
    with mock.patch.object(torch.nn.Dropout, "forward", lambda _, states: states):
        plain = train(output_dir=tmp_path / "plain", cuda_graphs=False, **flags)
        assert not replays.called
        replayed = train(**flags)
    assert replays.called
    assert_close(weights(replayed), weights(plain), atol=1e-4, rtol=0)
    assert replayed.scores["train_loss"] == pytest.approx(plain.scores["train_loss"], abs=1e-4)


def test_a_resumed_run_records_anew_and_ends_as_an_unbroken_one(train, replays, tmp_path):
    data = toy_data.write_csv(tmp_path / "reviews.csv", toy_data.reviews(200))
    flags = {"validation": data, "max_steps": 27, "learning_rate": 1e-3, "bf16": True}
    unbroken = train(data, output_dir=tmp_path / "unbroken", **flags)

    def interrupt(self, args, state, control, **_):
        if state.global_step == 20:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TimedCheckpoints, "seconds", 0)
        patch.setattr(TimedCheckpoints, "on_pre_optimizer_step", interrupt)
        train(data, **flags)
    replays.reset_mock()
    assert_close(weights(train(data, **flags)), weights(unbroken), atol=0, rtol=0)
    assert 0 < replays.call_count < 7
