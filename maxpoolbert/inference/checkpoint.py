"""Runs a checkpoint with torch, using the installed model code and none of the checkpoint's."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import transformers

from configuration_maxpoolbert import HEADS, MaxPoolBertConfig
from loading_maxpoolbert import require_weights, safetensors_folder, without_loading_reports
from maxpoolbert.console import quiet_libraries
from maxpoolbert.errors import UserError, explained
from maxpoolbert.forward import best_device, run_model
from maxpoolbert.inference.classifier import Advance, Classifier
from maxpoolbert.pretrained import download_options, read_tokenizer
from maxpoolbert.problems import Problem
from maxpoolbert.tokens import TokenRow
from modeling_maxpoolbert import MaxPoolBertForSequenceClassification


@dataclass(kw_only=True)
class CheckpointClassifier(Classifier):
    model: Any

    @classmethod
    def load(cls, name: str) -> Self:
        _limit_kernel_caches()
        with explained(f"Cannot load the model {name}"), without_loading_reports(), quiet_libraries():
            options = download_options(name)
            stored, _ = transformers.PretrainedConfig.get_config_dict(name, **options)
            if stored.get("model_type") != MaxPoolBertConfig.model_type:
                raise UserError(f"{name} is not a MaxPoolBERT checkpoint. Make one from it with maxpoolbert train.")
            folder = safetensors_folder(name, options)
            # A stored attention implementation can name code on the Hub, so the default replaces it.
            model, report = MaxPoolBertForSequenceClassification.from_pretrained(
                folder, dtype=torch.float32, attn_implementation=None, output_loading_info=True
            )
            require_weights(name, report["missing_keys"])
            fix = "Save the tokenizer into the same folder as the model."
            tokenizer = read_tokenizer(name, fix, config=model.config, **options)
        return cls.of(model.to(best_device()), tokenizer)

    @classmethod
    def of(cls, model: Any, tokenizer: Any) -> Self:
        config = model.config
        return cls(
            labels=[str(config.id2label[index]) for index in range(config.num_labels)],
            problem=Problem(config.problem_type or Problem.SINGLE_LABEL),
            thresholds=config.label_thresholds,
            text_columns=config.text_columns,
            tokenizer=tokenizer,
            model=model,
        )

    def _run(self, rows: Sequence[TokenRow], advance: Advance) -> np.ndarray:
        def read(output: Any) -> torch.Tensor:
            advance(len(output.logits))
            return output.logits

        return run_model(self.model, rows, read=read)

    @torch.inference_mode()
    def layer_shares(self, row: TokenRow) -> dict[int, float]:
        config, head = self.model.config, HEADS[self.model.config.head]
        if head.layers != "max":
            return {}
        inputs = {name: torch.from_numpy(ids)[None].long().to(self.model.device) for name, ids in row.items()}
        states = self.model(**inputs, output_hidden_states=True).hidden_states
        layers = range(len(states) - config.num_pooled_layers, len(states))
        pooled = torch.cat([states[layer][:, :1] if head.tokens == "first" else states[layer] for layer in layers])
        pooled[:-1] = self.model.on_last_layers_scale(pooled[:-1])
        wins = pooled.argmax(0).flatten().bincount(minlength=len(layers))
        return dict(zip(layers, (wins / wins.sum()).tolist(), strict=True))


def _limit_kernel_caches() -> None:
    """oneDNN and torch each keep the kernels of the last 1,024 shapes, so memory would climb through a long file.

    A batch needs a few dozen at most. The settings are read when the process first uses oneDNN.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")
