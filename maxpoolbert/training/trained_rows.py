"""Spares the optimizer the embedding rows that training never touches."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional


class TrainedRows(nn.Module):
    """An embedding table of which only some rows are parameters. Its state dict is the plain table's.

    A token that no training row holds never has a gradient, so Adam never moves it. Leaving it out gives the same
    model, except that weight decay does not shrink it.
    """

    ids: Tensor
    slots: Tensor

    def __init__(self, table: nn.Embedding, ids: Tensor) -> None:
        super().__init__()
        ids = ids.to(table.weight.device)
        self.weight = nn.Parameter(table.weight.detach(), requires_grad=False)
        self.rows = nn.Parameter(self.weight[ids])
        slots = ids.new_full((len(self.weight),), -1).index_copy(0, ids, torch.arange(len(ids), device=ids.device))
        self.register_buffer("ids", ids, persistent=False)
        self.register_buffer("slots", slots, persistent=False)
        self.register_state_dict_post_hook(_store_as_table)
        self.register_load_state_dict_pre_hook(_load_from_table)

    def forward(self, input_ids: Tensor) -> Tensor:
        slots = self.slots[input_ids]
        trained = functional.embedding(slots.clamp(min=0), self.rows)
        return torch.where(slots[..., None] >= 0, trained, functional.embedding(input_ids, self.weight))


def _store_as_table(module: TrainedRows, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    rows = state.pop(f"{prefix}rows")
    state[f"{prefix}weight"] = state[f"{prefix}weight"].index_copy(0, module.ids.to(rows.device), rows)


def _load_from_table(module: TrainedRows, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    state[f"{prefix}rows"] = state[f"{prefix}weight"][module.ids.cpu()]


def train_only_seen_tokens(trainer: Any, input_ids: Iterable[np.ndarray]) -> None:
    model, is_sharded = trainer.model, trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
    table = model.get_input_embeddings()
    if type(table) is nn.Embedding and table.weight.requires_grad and not is_sharded:  # Sharding owns the state dict.
        seen = np.zeros(table.num_embeddings, bool)
        for ids in input_ids:
            seen[ids] = True
        if table.padding_idx is not None:
            seen[table.padding_idx] = False
        model.set_input_embeddings(TrainedRows(table, torch.from_numpy(seen.nonzero()[0])))
