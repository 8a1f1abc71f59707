"""Loads the tokenizer and the model for a task."""

from typing import Any

from transformers import AutoConfig, PretrainedConfig

from maxpoolbert.data.task import Task
from maxpoolbert.errors import UserError, explained
from maxpoolbert.pretrained import download_options, read_tokenizer
from maxpoolbert.tokens import NO_LENGTH_LIMIT
from maxpoolbert.training.lora import add_lora
from maxpoolbert.training.options import Options
from modeling_maxpoolbert import MaxPoolBertForSequenceClassification

_CUSTOMARY_LENGTH = 128
# Attention's cost a token grows with the window. Pairs keep the widest one, because their texts must meet in it.
_SINGLE_TEXT_WINDOW = 256
_CHECK_THE_NAME = "Check --model_name_or_path, the network and, for a private model, `hf auth login`."


def _download_options(options: Options, name: str) -> dict[str, Any]:
    """--model_revision is about the backbone alone. It is pinned on first use, because a run loads it several times."""
    if name != options.model_name_or_path:
        return download_options(name, **options.hub_options())
    found = download_options(name, options.model_revision, **options.hub_options())
    options.model_revision = found["revision"]
    return found


def stored_config(options: Options) -> dict[str, Any]:
    name = options.config_name or options.model_name_or_path
    with explained(f"Cannot load {name}", _CHECK_THE_NAME):
        config, _ = PretrainedConfig.get_config_dict(name, **_download_options(options, name))
    if not config:
        raise UserError(f"{name} has no config.json. Set --model_name_or_path to a model's folder or Hub name.")
    return config


def load_tokenizer(options: Options, task: Task, backbone_config: Any, *, keeps_length: bool) -> Any:
    """The tokenizer's `model_max_length` records where texts are cut, so that `pipeline` and `predict` agree."""
    name = options.tokenizer_name or options.model_name_or_path
    config, fix = None if options.tokenizer_name else backbone_config, "Set --tokenizer_name."
    with explained(f"Cannot load a tokenizer from {name}", fix):
        tokenizer = read_tokenizer(
            name, fix, config=config, trust_remote_code=options.trust_remote_code, **_download_options(options, name)
        )
    if options.max_seq_length is not None:
        tokenizer.model_max_length = options.max_seq_length
    elif not keeps_length:
        cuts = task.glue_name is not None or options.recipe == "standard"
        tokenizer.model_max_length = _CUSTOMARY_LENGTH if cuts else NO_LENGTH_LIMIT
    return tokenizer


def build_model(options: Options, task: Task, *, trains: bool) -> Any:
    """The model before training: float32, and wrapped by peft for a LoRA run."""
    whole_single_texts = trains and not task.glue_name and not options.max_seq_length and len(task.text_columns) == 1
    given = {name: getattr(options, name) for name in ("head", "num_pooled_layers", "num_pooling_heads", "window_size")}
    if whole_single_texts and options.window_size is None:
        given["window_size"] = _SINGLE_TEXT_WINDOW
    with explained(f"Cannot use {options.model_name_or_path}"):
        if options.config_name:
            given["backbone_config"] = AutoConfig.from_pretrained(
                options.config_name, trust_remote_code=False, **_download_options(options, options.config_name)
            )
        model = MaxPoolBertForSequenceClassification.from_backbone(
            options.model_name_or_path,
            id2label=dict(enumerate(task.label_names)),
            problem_type=task.problem.value,
            text_columns=task.text_columns,
            **{name: value for name, value in given.items() if value is not None},
            **_download_options(options, options.model_name_or_path),
        )
    if not trains and not model.is_fine_tuned:
        raise UserError(
            f"{options.model_name_or_path} has no trained {model.config.head} head for these labels. "
            "Add --do_train, or name a model that was trained on them."
        )
    if trains and options.use_lora:
        return add_lora(model, rank=options.lora_rank, alpha=options.lora_alpha, dropout=options.lora_dropout)
    return model
