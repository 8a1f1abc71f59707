"""MaxPoolBERT (arXiv 2505.15696): a BERT-like encoder, then pooling over its last layers and over its tokens.

Shapes: B rows, L tokens a row, H hidden size, A pooling heads. The backbone reads N windows of W tokens; unless a row
is too long for it, N is B and W is L.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModel, AutoModelForSequenceClassification, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling, SequenceClassifierOutput

# The Hub's loader needs the first form, and an install the second. transformers 5.0 copies only the files named here.
try:
    from .configuration_maxpoolbert import HEADS, MaxPoolBertConfig
    from .kernels_maxpoolbert import fast_kernels, maximum
    from .layout_maxpoolbert import lay_out
    from .loading_maxpoolbert import (
        HUB_OPTIONS,
        SAFE_LOADING,
        Source,
        carry_over_head,
        check_is_encoder,
        load_stock_source,
        require_weights,
        safetensors_folder,
    )
    from .packing_maxpoolbert import PackedBatch, packable_layers
    from .windows_maxpoolbert import Windows, is_tracing, windows_for
except ImportError:
    from configuration_maxpoolbert import HEADS, MaxPoolBertConfig
    from kernels_maxpoolbert import fast_kernels, maximum
    from layout_maxpoolbert import lay_out
    from loading_maxpoolbert import (
        HUB_OPTIONS,
        SAFE_LOADING,
        Source,
        carry_over_head,
        check_is_encoder,
        load_stock_source,
        require_weights,
        safetensors_folder,
    )
    from packing_maxpoolbert import PackedBatch, packable_layers
    from windows_maxpoolbert import Windows, is_tracing, windows_for

# Pre-norm backbones norm their last layer alone. Pooled layers all go through that norm, to be on one scale.
_FINAL_NORMS = {
    "modernbert": "final_norm",
    "eurobert": "norm",
    "megatron-bert": "encoder.ln",
    "roberta-prelayernorm": "LayerNorm",
    "xlm-roberta-xl": "encoder.LayerNorm",
    "esm": "encoder.emb_layer_norm_after",
}


@dataclass
class MaxPoolBertModelOutput(BaseModelOutputWithPooling):
    pooling_weights: Tensor | None = None  # [B, A, L]


@dataclass
class MaxPoolBertClassifierOutput(SequenceClassifierOutput):
    pooling_weights: Tensor | None = None  # [B, A, L]
    token_states: Tensor | None = None  # [B, L, H], after pooling over layers


class _BackboneRun(NamedTuple):
    layers: Iterable[Tensor]  # The embedding output or a later one, and each layer's after it.
    length: int
    unpack: Callable[[Tensor], Tensor]  # One of those -> [N, W, H]
    attentions: Any = None


class MaxPoolBertHead(nn.Module):
    """Every weight that the backbone lacks. peft trains and saves a module named `classifier` whole."""

    def __init__(self, config: MaxPoolBertConfig, *, with_projection: bool) -> None:
        super().__init__()
        self.tokens, self.num_heads, width = HEADS[config.head].tokens, config.num_pooling_heads, config.hidden_size
        if self.tokens == "attention":
            self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))
        if self.tokens == "dense":
            self.dense = nn.Linear(width, width)
        if with_projection:
            self.dropout = nn.Dropout(config.classifier_dropout)
            self.projection = nn.Linear(width, config.num_labels)

    def forward(self, states: Tensor, windows: Windows) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """[N, W, H] -> the sentence vector [B, H], the logits, and the attention weights [B, A, L]."""
        weights = None
        if self.tokens == "attention":
            sentence, weights = self._attend(states, windows)
        elif self.tokens == "mean":
            sentence = windows.weighted_sum(states, (windows.real / windows.real.sum(1, keepdim=True))[..., None])[:, 0]
        elif self.tokens == "dense":
            sentence = self.dense(windows.first_token(states))
        else:
            sentence = windows.first_token(states)
        sentence = sentence.tanh()
        return sentence, self.projection(self.dropout(sentence)) if hasattr(self, "projection") else None, weights

    def _attend(self, states: Tensor, windows: Windows) -> tuple[Tensor, Tensor]:
        """Multi-head attention from the first token. With one query, neither projection has to touch the tokens."""
        by_head = (self.num_heads, -1)
        query = self.query(windows.first_token(states)).unflatten(1, by_head)  # [B, A, H/A]
        query = query * query.shape[-1] ** -0.5
        # Folding reads the weights, which a quantised, sharded or offloaded layer has only while it is called.
        folds = all(type(layer) is nn.Linear and "forward" not in vars(layer) for layer in (self.key, self.value))
        if folds:
            probe = (query.transpose(0, 1) @ self.key.weight.unflatten(0, by_head)).permute(1, 2, 0)  # [B, H, A]
            offset = (query * self.key.bias.view(by_head)).sum(-1)  # [B, A]
            scores = (states @ probe[windows.owner]).float() + offset[windows.owner][:, None]  # [N, W, A]
        else:
            scores = (self.key(states).unflatten(2, by_head) * query[windows.owner][:, None]).sum(-1).float()
        weights = windows.join(scores, fill=-torch.inf).transpose(1, 2).softmax(-1)  # [B, A, L]
        mixed = windows.weighted_sum(states, weights.transpose(1, 2))  # [B, A, H]
        if folds:
            value = mixed.transpose(0, 1) @ self.value.weight.unflatten(0, by_head).transpose(1, 2)  # [A, B, H/A]
            value = value.transpose(0, 1).flatten(1) + self.value.bias
        else:
            value = self.value(mixed).unflatten(2, by_head).diagonal(dim1=1, dim2=2).transpose(1, 2).flatten(1)
        return self.output(value), weights


class MaxPoolBertPreTrainedModel(PreTrainedModel):
    config_class: Any = MaxPoolBertConfig
    config: MaxPoolBertConfig
    base_model_prefix = "backbone"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _supports_flash_attn = True
    accepts_loss_kwargs = False  # Otherwise Trainer leaves the division for gradient accumulation to the model.
    is_classifier = True
    is_fine_tuned = False  # Whether the head is a whole trained one, which a training run keeps.
    known_states: Any = None  # A training run may set it, to look up what its frozen layers give for a batch.
    token_capacity: int | None = None  # And this, to record a CUDA graph: rows then fit a window and start at 0.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # FSDP2 gives the model a subclass of its own. A save would copy torch's file, and name it in `auto_map`.
        if cls.__module__.startswith("torch."):
            cls.__module__, cls.__name__ = cls.__bases__[-1].__module__, cls.__bases__[-1].__name__

    def __init__(self, config: MaxPoolBertConfig, backbone: Any = None) -> None:
        super().__init__(config)
        check_is_encoder("The backbone", config.backbone_config)
        config.settle()
        if backbone is None:
            backbone = AutoModel.from_config(config.backbone_config, trust_remote_code=False)
        self.backbone = backbone
        if getattr(self.backbone, "pooler", None) is not None:
            self.backbone.pooler = None  # It would get no gradient, which DDP refuses.
        self.classifier = MaxPoolBertHead(config, with_projection=self.is_classifier)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        # While a checkpoint loads, transformers makes nn.init skip the tensors that came from it.
        if isinstance(module, nn.Linear):
            if any(module is getattr(self.classifier, name, None) for name in ("query", "key", "value", "output")):
                nn.init.xavier_uniform_(module.weight)
            else:
                nn.init.normal_(module.weight, std=getattr(self.config.backbone_config, "initializer_range", 0.02))
            nn.init.zeros_(module.bias)

    @classmethod
    def from_backbone(cls, name_or_path: Any, **options: Any) -> Any:
        """Puts a head on an encoder, or on the encoder of a fine-tuned checkpoint, stock or ours.

        `options` are config fields, Hub options such as `revision`, `dtype` (float32 by default) and
        `attn_implementation`. A head of the same kind is kept; so is its last layer, if the labels match by name.
        """
        hub_options = {name: options.pop(name) for name in HUB_OPTIONS if name in options}
        model_options = {"dtype": options.pop("dtype", torch.float32)}
        model_options["attn_implementation"] = options.pop("attn_implementation", None)
        backbone_config = options.pop("backbone_config", None)
        stored, _ = PretrainedConfig.get_config_dict(name_or_path, **hub_options)
        if stored.get("model_type") == MaxPoolBertConfig.model_type:
            is_base = stored.get("architectures") == ["MaxPoolBertModel"]
            loader = MaxPoolBertModel if is_base else MaxPoolBertForSequenceClassification
            ours = loader.from_pretrained(safetensors_folder(name_or_path, hub_options), **model_options)
            layers = {name: layer for name, layer in ours.classifier.named_children() if isinstance(layer, nn.Linear)}
            source = Source(ours.config, ours.backbone, ours.config.head, layers)
            kept = ("head", "num_pooled_layers", "num_pooling_heads", "classifier_dropout", "window_size")
            options = {**{name: stored[name] for name in kept}, **options}
        else:
            source = load_stock_source(name_or_path, stored, hub_options, {**model_options, "config": backbone_config})
        if "label2id" in options:
            options.setdefault("id2label", {index: name for name, index in options["label2id"].items()})
        same_count = options.get("num_labels", source.config.num_labels) == source.config.num_labels
        if "projection" in source.layers and "id2label" not in options and same_count:
            options = {"id2label": source.config.id2label, "problem_type": source.config.problem_type, **options}

        attention = {"backbone_config": source.backbone.config._attn_implementation}
        config = MaxPoolBertConfig(source.backbone.config, attn_implementation=attention, **options)
        model = cls(config, source.backbone)
        model.classifier.to(source.backbone.dtype)
        model.is_fine_tuned = carry_over_head(source, model)
        return model.eval()

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        loaded: Any = super().from_pretrained(*args, **{**SAFE_LOADING, **kwargs, "output_loading_info": True})
        model, report = loaded
        require_weights(model.name_or_path, (key for key in report["missing_keys"] if key.startswith("backbone.")))
        replaced = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
        model.is_fine_tuned = not replaced
        if "classifier.projection.weight" in replaced:  # They were fitted to the layer that is gone.
            model.config.logit_scale, model.config.logit_offset, model.config.label_thresholds = 1.0, None, None
        return loaded if kwargs.get("output_loading_info") else model

    def save_pretrained(self, *args: Any, **kwargs: Any) -> Any:
        # By default a backbone's old `gamma` and `beta` names come back, and Trainer then skips them on resume.
        return super().save_pretrained(*args, **{"save_original_format": False, **kwargs})

    @property
    def window_size(self) -> int:
        """The most tokens that the backbone reads at once."""
        padding_id = getattr(getattr(self.backbone, "embeddings", None), "padding_idx", None)
        limit = getattr(self.config.backbone_config, "max_position_embeddings", 512)
        limit -= 0 if padding_id is None else padding_id + 1  # RoBERTa's positions start after the padding id.
        return min(self.config.window_size or limit, limit)

    def on_last_layers_scale(self, states: Tensor) -> Tensor:
        path = _FINAL_NORMS.get(self.config.backbone_config.model_type)
        return attrgetter(path)(self.backbone)(states) if path else states

    def _encode(
        self,
        inputs: dict[str, Any],
        attention_mask: Tensor | None,
        output_attentions: bool | None,
        output_hidden_states: bool | None,
        every_token: bool,
    ) -> tuple[Tensor, Windows, dict[str, Any]]:
        """The states that the head reads [N, W, H], their windows, and the backbone's outputs that were asked for."""
        config, count = self.config, self.config.layers_read
        output_attentions = config.output_attentions if output_attentions is None else output_attentions
        output_hidden_states = config.output_hidden_states if output_hidden_states is None else output_hidden_states
        inputs, windows = self.split_into_windows(inputs, attention_mask)
        every_token = every_token or HEADS[config.head].tokens not in ("first", "dense")
        run = self._run_backbone(inputs, windows.mask, output_attentions, output_hidden_states, every_token)

        layers, outputs = run.layers, {"attentions": run.attentions}
        if output_hidden_states:
            layers = list(layers)
            outputs["hidden_states"] = tuple(windows.join(run.unpack(states)) for states in layers)
        pooled, last = self._pool_layers(islice(layers, run.length - count, None))
        if not self.is_classifier:
            outputs["last_hidden_state"] = windows.join(run.unpack(last))
        return run.unpack(pooled), windows, outputs

    def _pool_layers(self, layers: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
        """The running maximum or mean of the layers that the head reads, and the last of them."""
        count, way = self.config.layers_read, HEADS[self.config.head].layers
        combine = torch.add if way == "mean" else torch.maximum if is_tracing() else maximum
        pooled: Any = None
        for number, states in enumerate(layers, 1):
            scaled = self.on_last_layers_scale(states) if number < count else states
            pooled = scaled if pooled is None else combine(pooled, scaled)
        return pooled / count if way == "mean" else pooled, states

    def _run_backbone(
        self, inputs: dict[str, Tensor], mask: Tensor, attentions: bool, every_layer: bool, every_token: bool
    ) -> _BackboneRun:
        """On real tokens only where that is possible, and else by the backbone's own forward."""
        packable = "input_ids" in inputs and not attentions and not is_tracing()
        if packable and (parts := packable_layers(self.backbone)):
            layout = lay_out(mask, self.config.backbone_config.num_attention_heads, self.token_capacity)
            batch = PackedBatch(mask, layout, first_only=not every_token and not every_layer)
            looks_up = self.known_states and not every_layer and not self.token_capacity
            known = self.known_states(inputs, mask) if looks_up else None
            length = len(parts) + 1 - (known[0] if known else 0)
            return _BackboneRun(batch.run(self.backbone, parts, inputs, known), length, batch.unpack)
        # A recomputation for gradient checkpointing would run outside the context, so it serves inference alone.
        infers = not torch.is_grad_enabled() and not is_tracing()
        with fast_kernels(mask.device, mask.numel() if infers else 0, self.config.hidden_size, training=False):
            stock = self.backbone(
                **inputs,
                attention_mask=mask.long(),
                output_attentions=attentions,
                output_hidden_states=True,
                return_dict=True,
            )
        layers = [*stock.hidden_states[:-1], stock.last_hidden_state]
        return _BackboneRun(layers, len(layers), nn.Identity(), stock.attentions)

    def split_into_windows(
        self, inputs: dict[str, Any], attention_mask: Tensor | None
    ) -> tuple[dict[str, Tensor], Windows]:
        inputs = {name: values for name, values in inputs.items() if values is not None}
        if ("input_ids" in inputs) == ("inputs_embeds" in inputs):
            raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
        tokens = inputs["input_ids"] if "input_ids" in inputs else inputs["inputs_embeds"][..., 0]
        if "position_ids" in inputs:
            if tokens.shape[1] > self.window_size:
                raise ValueError(f"With position_ids, an input may have at most {self.window_size} tokens.")
            inputs["position_ids"] = inputs["position_ids"].expand(tokens.shape)
        if not getattr(self.config.backbone_config, "type_vocab_size", 0):
            inputs.pop("token_type_ids", None)
        mask = torch.ones_like(tokens) if attention_mask is None else attention_mask
        windows = Windows(mask) if self.token_capacity else windows_for(mask, self.window_size)
        fills = {"input_ids": getattr(self.config.backbone_config, "pad_token_id", None) or 0}
        return {name: windows.split(values, fills.get(name, 0)) for name, values in inputs.items()}, windows


class MaxPoolBertModel(MaxPoolBertPreTrainedModel):
    """Token states, and the sentence vector as `pooler_output`: after tanh, like BERT's."""

    is_classifier = False
    _keys_to_ignore_on_load_unexpected = [r"classifier\.projection\."]

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        output_pooling_weights: bool = False,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> MaxPoolBertModelOutput | tuple[Any, ...]:
        inputs = {"input_ids": input_ids, "inputs_embeds": inputs_embeds}
        inputs |= {"token_type_ids": token_type_ids, "position_ids": position_ids}
        states, windows, outputs = self._encode(
            inputs, attention_mask, output_attentions, output_hidden_states, every_token=True
        )
        sentence, _, weights = self.classifier(states, windows)
        weights = weights if output_pooling_weights else None
        output = MaxPoolBertModelOutput(pooler_output=sentence, pooling_weights=weights, **outputs)
        return output if (self.config.return_dict if return_dict is None else return_dict) else output.to_tuple()


class MaxPoolBertForSequenceClassification(MaxPoolBertPreTrainedModel):
    """Single-label and multi-label classification, and regression, chosen by `config.problem_type`."""

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        output_pooling_weights: bool = False,
        return_dict: bool | None = None,
        output_token_states: bool = False,
        **kwargs: Any,
    ) -> MaxPoolBertClassifierOutput | tuple[Any, ...]:
        inputs = {"input_ids": input_ids, "inputs_embeds": inputs_embeds}
        inputs |= {"token_type_ids": token_type_ids, "position_ids": position_ids}
        states, windows, outputs = self._encode(
            inputs, attention_mask, output_attentions, output_hidden_states, every_token=output_token_states
        )
        outputs["token_states"] = windows.join(states) if output_token_states else None
        _, logits, weights = self.classifier(states, windows)
        logits = self.rescale(logits.float())
        loss: Any = None if labels is None else self.compute_loss(logits, labels.to(logits.device))
        weights = weights if output_pooling_weights else None
        output = MaxPoolBertClassifierOutput(loss=loss, logits=logits, pooling_weights=weights, **outputs)
        return output if (self.config.return_dict if return_dict is None else return_dict) else output.to_tuple()

    def rescale(self, logits: Tensor) -> Tensor:
        logits, offset = logits * self.config.logit_scale, self.config.logit_offset
        if offset is None:
            return logits
        return logits + (offset[0] if len(offset) == 1 else logits.new_tensor(offset))  # A CUDA graph copies no list.

    def compute_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.config.problem_type is None:
            one_per_label = labels.shape == logits.shape
            self.config.problem_type = "multi_label_classification" if one_per_label else "single_label_classification"
        if self.config.problem_type == "regression":
            return functional.mse_loss(logits, labels.view_as(logits).float()) / self.config.logit_scale**2
        if self.config.problem_type == "multi_label_classification":
            return functional.binary_cross_entropy_with_logits(logits, labels.view_as(logits).float())
        return functional.cross_entropy(logits, labels.view(-1).long())


# The first call makes a save copy this code. The second tells `pipeline` that the class is a classifier.
MaxPoolBertModel.register_for_auto_class("AutoModel")
MaxPoolBertForSequenceClassification.register_for_auto_class("AutoModelForSequenceClassification")
AutoModelForSequenceClassification.register(MaxPoolBertConfig, MaxPoolBertForSequenceClassification, exist_ok=True)
