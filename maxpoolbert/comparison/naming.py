"""Names for tasks and variants that say no more than is needed to tell them apart."""

from collections.abc import Iterable, Sequence
from typing import Any

from maxpoolbert.comparison.records import TaskRecord, Variant

_PHRASES = {"model_name_or_path": "backbone {}", "use_lora": "LoRA", "train_size": "{} rows"}
_PHRASES |= {"num_pooled_layers": "k={}", "num_pooling_heads": "attention heads {}"}
# Settings that a variant has only if they apply to its head, or to LoRA.
CONDITIONAL = ("num_pooled_layers", "num_pooling_heads", "lora_rank", "lora_alpha", "lora_dropout")


def varying(variants: Sequence[Variant]) -> list[str]:
    """The settings that differ between variants, apart from the head."""
    names = sorted({name for variant in variants for name in variant.settings} - {"head"})
    return [name for name in names if len(_values(variants, name)) > 1]


def _values(variants: Sequence[Variant], name: str) -> set[str]:
    return {repr(each.identity.get(name)) for each in variants if name in each.settings or name not in CONDITIONAL}


def variant_names(variants: Sequence[Variant], *, leave_out: str = "") -> dict[str, str]:
    """By key."""
    shown = [name for name in varying(variants) if name != leave_out]
    return {
        variant.key: ", ".join([variant.settings["head"], *_phrases(variant, shown, variants)]) for variant in variants
    }


def shared_settings(variants: Sequence[Variant]) -> list[str]:
    merged = Variant({name: value for variant in variants for name, value in variant.settings.items()}, {})
    return _phrases(merged, sorted(merged.settings.keys() - {"head", *varying(variants)}), [])


def _phrases(variant: Variant, names: Iterable[str], others: Sequence[Variant]) -> list[str]:
    phrases = []
    for name in names:
        value: Any = variant.settings.get(name, "all" if name == "train_size" else None)
        if value is None:
            continue
        if len({other.versions.get(name) for other in others if other.settings.get(name) == value}) > 1:
            value = f"{value}@{variant.versions[name].rpartition('@')[2][:7]}"
        phrase = _PHRASES[name].format(value) if name in _PHRASES else f"{name} {value}"
        phrases.append(phrase.replace("/class rows", " rows a class"))
    return phrases


def task_names(tasks: Iterable[TaskRecord]) -> dict[str, str]:
    """By digest. A file whose rows have changed is another task, under the same name."""
    names = {task.digest: task.name for task in tasks}
    repeated = {name for name in names.values() if [*names.values()].count(name) > 1}
    return {digest: f"{name} (data {digest[:7]})" if name in repeated else name for digest, name in names.items()}
