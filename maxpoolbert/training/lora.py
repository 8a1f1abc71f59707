"""LoRA adapters, by peft."""

import json
import os
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from maxpoolbert.errors import UserError, explained
from maxpoolbert.training.folder import ADAPTER_FOLDER, ADAPTER_RECORD
from modeling_maxpoolbert import MaxPoolBertForSequenceClassification

_ADAPTER_FILES = (ADAPTER_RECORD, "adapter_config.json", "adapter_model.safetensors")
_REBUILT = ("architectures", "auto_map", "backbone_config", "dtype", "model_type", "transformers_version")


def add_lora(model: Any, *, rank: int, alpha: int, dropout: float) -> Any:
    """Adapts every linear layer of the backbone. peft trains the head whole, because it is named `classifier`."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        task_type="SEQ_CLS", target_modules="all-linear", r=rank, lora_alpha=alpha, lora_dropout=dropout
    )
    return get_peft_model(model, config)


def save_adapter(model: Any, folder: Path, *, backbone: str, revision: str) -> None:
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # peft's blank card.
    config = {key: value for key, value in model.config.to_diff_dict().items() if key not in _REBUILT}
    backbone = str(Path(backbone).resolve()) if Path(backbone).is_dir() else backbone
    # A branch moves on, and the adapter fits only the weights that it was trained on.
    record = {"backbone": backbone, "revision": getattr(revision, "resolved", revision), "config": config}
    (folder / ADAPTER_RECORD).write_text(json.dumps(record, indent=2))


def load_adapter(name_or_path: str | os.PathLike[str], *, backbone: str | None = None, **hub_options: Any) -> Any:
    """A LoRA run's adapter and head on the untouched backbone, as a `peft.PeftModel`.

    `name_or_path` is the run's folder, its `adapter` folder, or its Hub repository. `backbone` says where the backbone
    is now, if it has moved.
    """
    from peft import PeftModel

    name = os.fspath(name_or_path)
    hub_options["subfolder"] = "" if Path(name, ADAPTER_RECORD).exists() else ADAPTER_FOLDER
    with explained(f"Cannot load an adapter from {name}", "Name the output of a run with --use_lora."):
        # Given a name or a folder without safetensors, peft would fall back on a pickle.
        files = [Path(cached_file(name, file, **hub_options) or "") for file in _ADAPTER_FILES]
        record = json.loads(files[0].read_bytes())
    if not (backbone or record["backbone"]):
        raise UserError(f"The adapter in {name} was trained on a local backbone. Pass its folder as `backbone`.")
    shared = {key: value for key, value in hub_options.items() if key not in ("subfolder", "revision")}
    revision = None if backbone else record["revision"]
    record["config"].pop("attn_implementation", None)  # It can name code on the Hub.
    with explained(f"Cannot load the backbone of {name}"):
        base = MaxPoolBertForSequenceClassification.from_backbone(
            backbone or record["backbone"], revision=revision, **shared, **record["config"]
        )
    for key in ("logit_scale", "logit_offset", "label_thresholds"):  # A fine-tuned backbone brings its own.
        setattr(base.config, key, record["config"][key])
    with explained(f"Cannot load an adapter from {name}"):
        return PeftModel.from_pretrained(base, os.fspath(files[-1].parent))
