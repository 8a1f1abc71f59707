"""Takes a backbone, and whatever part of a head still applies, from a pretrained or fine-tuned checkpoint."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn
from transformers.utils import cached_file

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
# No pickles, and no Hub kernels: on a GPU, transformers would download their code and run it, or fail offline.
SAFE_LOADING: dict[str, Any] = {"use_safetensors": True, "use_kernels": False}

# Stock classifiers that compute exactly the `cls` head: the paths of their dense and last layers.
_STOCK_HEADS = {
    "bert": ("bert.pooler.dense", "classifier"),
    "albert": ("albert.pooler", "classifier"),
    **dict.fromkeys(("roberta", "xlm-roberta", "camembert", "mpnet"), ("classifier.dense", "classifier.out_proj")),
}
_PICKLES = (
    "Other formats, such as pytorch_model.bin, are pickles, which can run code. Choose a revision that has "
    "safetensors (on the Hub often a pull request, such as refs/pr/1), or, if you trust the files, load the model "
    "and its tokenizer with transformers and call save_pretrained on both."
)
_OWN_CODE = (
    "needs model code from its own repository. That is never run, even with trust_remote_code, because every "
    "checkpoint would depend on it. Choose an encoder that transformers includes."
)


class Source(NamedTuple):
    """What a checkpoint offers a new model."""

    config: Any
    backbone: Any
    head: str  # the head that `layers` belong to
    layers: dict[str, nn.Module]  # by their names in `model.classifier`


def require_weights(name: Any, missing: Iterable[str]) -> None:
    """transformers fills missing weights at random, with a warning at most."""
    missing = sorted(missing)
    if missing:
        raise ValueError(f"{name} lacks {len(missing)} of the model's weights, such as {missing[0]}. Check its files.")


@contextmanager
def without_loading_reports() -> Iterator[None]:
    """transformers' table of unused pretraining weights reads like a fault, and `require_weights` names real ones."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def check_is_encoder(name: Any, config: Any) -> None:
    if getattr(config, "is_encoder_decoder", False):
        kind = "an encoder-decoder"
    elif getattr(config, "is_decoder", False) or (
        type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        and type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING
    ):
        kind = "a decoder"
    elif not hasattr(config, "vocab_size"):
        kind = "not a text model"
    else:
        return
    raise ValueError(f"{name} is {kind}. Choose a BERT-like encoder, such as google-bert/bert-base-uncased.")


def safetensors_folder(name: Any, hub_options: dict[str, Any]) -> Path:
    """A local folder with one commit's config and weights, from which transformers can load no pickle.

    `use_safetensors=True` is not enough. A config, an index or an adapter can still lead to a pickle, and for a Hub
    name transformers would have the Hub open a pull request with converted weights.
    """
    options = {key: value for key, value in hub_options.items() if value is not None}
    config = cached_file(name, "config.json", **options)
    if config is None:
        raise ValueError(f"{name} has no config.json. Name a model's folder or Hub repository.")
    folder, depth = Path(config).parent, len(Path(options.get("subfolder", "")).parts)
    options["revision"] = Path(config).parents[depth].name  # The cache names a folder after its commit.

    def fetch(*choices: str) -> str | None:
        """The first of these files that exists."""
        failure = None
        for file in choices:
            try:
                cached_file(name, file, **options)
                return file
            except OSError as error:  # Only a failed download has a cause.
                failure = failure or (error if error.__cause__ else None)
        if failure:
            raise failure
        return None

    try:
        has_adapter = fetch("adapter_config.json")
    except OSError:  # Offline, the cache may not know that there is none.
        has_adapter = None
    if has_adapter:
        raise ValueError(f"{name} holds an adapter. Merge it with peft's merge_and_unload, and save that model apart.")
    named = transformers.PretrainedConfig.get_config_dict(folder)[0].get("transformers_weights")
    choices = [named] if named else ["model.safetensors", "model.safetensors.index.json"]
    weights = fetch(*(file for file in choices if file.endswith((".safetensors", ".safetensors.index.json"))))
    shards = []
    if weights and weights.endswith(".json"):
        shards = sorted(set(json.loads((folder / weights).read_bytes())["weight_map"].values()))
    if not weights or not all(shard.endswith(".safetensors") for shard in shards):
        raise ValueError(f"{name} has no weights in safetensors. {_PICKLES}")
    for shard in shards:
        cached_file(name, shard, **options)
    return folder


def load_stock_source(
    name: Any, stored: dict[str, Any], hub_options: dict[str, Any], model_options: dict[str, Any]
) -> Source:
    """`stored` is the content of the checkpoint's config.json."""
    has_own_code = bool(stored.get("auto_map"))
    if has_own_code and stored.get("model_type") not in transformers.CONFIG_MAPPING:
        raise ValueError(f"{name} {_OWN_CODE}")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **hub_options)
    check_is_encoder(name, config)
    is_classifier = any(item.endswith("ForSequenceClassification") for item in config.architectures or ())
    has_head = is_classifier and config.model_type in _STOCK_HEADS
    loader = transformers.AutoModelForSequenceClassification if has_head else transformers.AutoModel
    folder = safetensors_folder(name, hub_options)
    if model_options.get("config") is not None:
        vars(model_options["config"]).pop("transformers_weights", None)  # It would name a file that was not checked.
    with without_loading_reports():
        model, report = loader.from_pretrained(
            folder, trust_remote_code=False, output_loading_info=True, **SAFE_LOADING, **model_options
        )
    missing = [key for key in report["missing_keys"] if not key.startswith("pooler.")]
    if missing and has_own_code:  # Some variants of BERT keep its `model_type`.
        raise ValueError(f"{name} {_OWN_CODE}")
    require_weights(name, missing)

    backbone, layers = model.base_model, {}
    pooler = getattr(backbone, "pooler", None)
    if has_head:
        layers["dense"], layers["projection"] = attrgetter(*_STOCK_HEADS[config.model_type])(model)
    elif pooler is not None and not report["missing_keys"]:
        layers["dense"] = getattr(pooler, "dense", pooler)
    backbone.config.architectures = None
    vars(backbone.config).pop("auto_map", None)
    backbone.config.id2label, backbone.config.label2id = {0: "LABEL_0", 1: "LABEL_1"}, {"LABEL_0": 0, "LABEL_1": 1}
    backbone.config.problem_type = None
    return Source(config, backbone, "cls", layers)


def label_order(source: Any, target: Any) -> list[int] | None:
    """For each of the target config's labels, its index in the source. None unless both have the same labels."""
    known = {str(name).strip().casefold(): index for index, name in source.id2label.items()}
    wanted = [str(target.id2label[index]).strip().casefold() for index in range(target.num_labels)]
    if source.num_labels == target.num_labels == 1:
        return [0]
    return [known[name] for name in wanted] if sorted(known) == sorted(wanted) else None


@torch.no_grad()
def carry_over_head(source: Source, model: Any) -> bool:
    """Copies the source's head if it is the same kind, and its last layer if the labels match by name.

    Returns whether the model now computes what the source did.
    """
    config, layers = model.config, dict(source.layers)
    if source.head != config.head:
        return False
    projection = layers.pop("projection", None)
    for name, layer in layers.items():
        getattr(model.classifier, name).load_state_dict(layer.state_dict())
    order = label_order(source.config, config)
    if projection is None or order is None or not hasattr(model.classifier, "projection"):
        return False
    model.classifier.projection.load_state_dict({key: rows[order] for key, rows in projection.state_dict().items()})
    config.logit_scale = getattr(source.config, "logit_scale", 1.0)
    for name in ("logit_offset", "label_thresholds"):
        values = getattr(source.config, name, None)
        setattr(config, name, values and [values[index] for index in order])
    shape = ("num_pooled_layers", "num_pooling_heads")
    return all(getattr(source.config, name, getattr(config, name)) == getattr(config, name) for name in shape)
