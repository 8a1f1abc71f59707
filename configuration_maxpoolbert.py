"""The MaxPoolBERT config, and the table of heads."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from transformers import AutoConfig, PretrainedConfig

FORMAT_VERSION = 1


class Head(NamedTuple):
    """A head is a way to combine layers, followed by a way to combine tokens."""

    layers: Literal["last", "max", "mean"]  # The maximum and the mean are of the last `num_pooled_layers`.
    tokens: Literal["first", "dense", "mean", "attention"]  # "dense" is the first token through a dense layer.

    @property
    def settings(self) -> dict[str, bool]:
        """For each of the config's settings of heads, whether it applies to this one."""
        return {"num_pooled_layers": self.layers != "last", "num_pooling_heads": self.tokens == "attention"}


HEADS = {
    "max_cls": Head(layers="max", tokens="first"),
    "mha": Head(layers="last", tokens="attention"),
    "max_seq_mha": Head(layers="max", tokens="attention"),
    "cls": Head(layers="last", tokens="dense"),
    "mean": Head(layers="last", tokens="mean"),
    "mean_seq_mha": Head(layers="mean", tokens="attention"),
}


class MaxPoolBertConfig(PretrainedConfig):
    """A backbone's whole config, and the head on top of it.

    Args:
        window_size: Longer inputs are read in windows of this many tokens. `None` is the backbone's own limit.
        logit_scale, logit_offset: The model returns `logit_scale * logits + logit_offset`. They hold a classifier's
            calibration, or the units of a regression target.
        label_thresholds: For multi-label models, the probability from which each label applies.
        text_columns: The names of the one or two columns that the model was trained on.
    """

    model_type = "maxpoolbert"
    sub_configs = {"backbone_config": AutoConfig}
    has_no_defaults_at_init = True

    def __init__(
        self,
        backbone_config: PretrainedConfig | dict[str, Any] | None = None,
        head: str = "max_seq_mha",
        num_pooled_layers: int = 3,
        num_pooling_heads: int = 4,
        classifier_dropout: float = 0.1,
        window_size: int | None = None,
        logit_scale: float = 1.0,
        logit_offset: list[float] | None = None,
        label_thresholds: list[float] | None = None,
        text_columns: list[str] | None = None,
        format_version: int = FORMAT_VERSION,
        **kwargs: Any,
    ) -> None:
        if format_version > FORMAT_VERSION:
            raise ValueError(
                f"This checkpoint has format {format_version}, and this code reads up to {FORMAT_VERSION}. "
                "Upgrade maxpoolbert, or load it with trust_remote_code=True."
            )
        if backbone_config is None:
            raise ValueError("This is not a MaxPoolBERT checkpoint. To put a head on an encoder, use from_backbone().")
        self.backbone_config: Any = (
            AutoConfig.for_model(**backbone_config) if isinstance(backbone_config, dict) else backbone_config
        )
        self.backbone_config.name_or_path = ""  # It may be a local path, and this config gets published.
        self.head = head
        self.num_pooled_layers = num_pooled_layers
        self.num_pooling_heads = num_pooling_heads
        self.classifier_dropout = classifier_dropout
        self.window_size = window_size
        self.logit_scale = logit_scale
        self.logit_offset = logit_offset
        self.label_thresholds = label_thresholds
        self.text_columns = text_columns
        self.format_version = format_version
        for name in ("pad_token_id", "bos_token_id", "eos_token_id"):  # Trainer compares these with the tokenizer's.
            kwargs.setdefault(name, getattr(self.backbone_config, name, None))
        super().__init__(**kwargs)
        # A save writes one entry, and a load from the Hub may prefix entries with a repository's name.
        self.auto_map = {
            "AutoConfig": "configuration_maxpoolbert.MaxPoolBertConfig",
            "AutoModel": "modeling_maxpoolbert.MaxPoolBertModel",
            "AutoModelForSequenceClassification": "modeling_maxpoolbert.MaxPoolBertForSequenceClassification",
        }
        self.settle()

    @property
    def hidden_size(self) -> int:
        return self.backbone_config.hidden_size

    @property
    def layers_read(self) -> int:
        """How many of the last layers the head reads."""
        return self.num_pooled_layers if HEADS[self.head].settings["num_pooled_layers"] else 1

    def settle(self) -> None:
        """Fills in what the labels imply, and raises a ValueError if the head does not fit the backbone."""
        if self.label2id is None and self.id2label is not None:
            self.label2id: Any = {name: index for index, name in self.id2label.items()}
        if self.problem_type is None and self.num_labels == 1:
            self.problem_type: Any = "regression"  # Otherwise `pipeline` puts a sigmoid on the score.
        if self.head not in HEADS:
            raise ValueError(f"Unknown head {self.head!r}. Choose one of: {', '.join(HEADS)}.")
        depth, attends = self.backbone_config.num_hidden_layers, HEADS[self.head].settings["num_pooling_heads"]
        if not 1 <= self.layers_read <= depth:
            raise ValueError(
                f"num_pooled_layers is {self.num_pooled_layers}, but the backbone has {depth} layers. "
                f"Choose a value from 1 to {depth}."
            )
        if attends and (self.num_pooling_heads < 1 or self.hidden_size % self.num_pooling_heads):
            raise ValueError(
                f"num_pooling_heads is {self.num_pooling_heads}, which does not divide the backbone's width. "
                f"Choose a divisor of {self.hidden_size}."
            )
        if self.window_size is not None and self.window_size < 3:
            raise ValueError("window_size must be at least 3, because each window repeats the first and last token.")


MaxPoolBertConfig.register_for_auto_class()
