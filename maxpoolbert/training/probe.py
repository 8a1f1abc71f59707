"""Fits the head's last layer on fixed features: before fine-tuning, and after it for the rows that were held out.

A random head sends noise into the backbone, and on small data can end below a linear model on frozen features. So
training starts from that model (Kumar et al. 2022).
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from maxpoolbert.forward import run_model
from maxpoolbert.tokens import TokenRow, tokenize

_MOST_ROWS = 10_000
# L2 penalties against the summed loss, for features of unit norm. A closer start leaves fine-tuning less to learn.
_START_PENALTY, _UPDATE_PENALTY = 0.5, 0.05
_ROWS_A_NAME = 2


def start_from_probe(
    model: Any, tokenizer: Any, rows: Sequence[TokenRow], labels: np.ndarray, *, progress: bool
) -> None:
    """Makes the head's attention a plain mean over tokens, and fits its last layer on the features that result."""
    head = model.classifier
    attends = head.tokens == "attention"
    if attends:
        nn.init.zeros_(head.query.weight)
        nn.init.eye_(head.value.weight)
        nn.init.eye_(head.output.weight)
        nn.init.zeros_(head.output.bias)
    chosen = _sample(len(rows))
    features = _features(model, [rows[index] for index in chosen], before_tanh=attends, progress=progress)
    targets = torch.from_numpy(labels[chosen])
    is_single_label = labels.ndim == 1 and model.config.num_labels > 1
    if is_single_label and (names := names_as_texts(model.config.id2label)):
        named, _ = tokenize(tokenizer, [(name,) for name in names.values()])
        features = torch.cat([features, *[_features(model, named, before_tanh=attends)] * _ROWS_A_NAME])
        targets = torch.cat([targets, torch.tensor([*names] * _ROWS_A_NAME)])
    if attends:
        weight = whitening(features, targets.long()) if is_single_label else torch.eye(features.shape[1])
        features = (features.double() @ weight.double()).float()  # Autocast leaves float64 alone.
        # Texts' means differ little beside what they share. Dropout on the shared part would drown the difference.
        head.output.load_state_dict({"weight": weight, "bias": -features.mean(0)})
        features = (features - features.mean(0)).tanh()

    def loss(outputs: Tensor) -> Tensor:
        return model.compute_loss(model.rescale(outputs), targets) * targets.numel()

    head.projection.load_state_dict(_fit_linear(features, model.config.num_labels, loss, _START_PENALTY))


def whitening(features: Tensor, classes: Tensor) -> Tensor:
    """A matrix that damps the directions in which the texts of one class differ, and keeps the features' spread.

    Its strength is the share of the variance that the classes explain. Where that is small, as with sentiment,
    those directions hold the signal too.
    """
    _, members, sizes = classes.unique(return_inverse=True, return_counts=True)
    centred = (features - features.mean(0)).double()
    means = centred.new_zeros(len(sizes), centred.shape[1]).index_add(0, members, centred) / sizes[:, None]
    residuals = centred - means[members]
    if not residuals.norm() > 0:  # Lone rows, copies, or the NaN of a broken backbone, which training reports.
        return torch.eye(features.shape[1])
    variances, directions = torch.linalg.eigh(residuals.T @ residuals / (len(classes) - len(sizes)))
    explained = (1 - variances.sum() / centred.var(0).sum()).clamp(min=0)
    matrix = directions * (1 + explained * variances / variances.mean()).rsqrt() @ directions.T
    return (matrix * centred.norm() / (centred @ matrix).norm()).float()


def names_as_texts(id2label: dict[int, str]) -> dict[int, str]:
    """A class called `card_arrival` is an example of itself, and one called `3` or `LABEL_3` is not."""
    texts = {index: re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", str(name)).strip() for index, name in id2label.items()}
    wordings = {re.sub(r"\d| ", "", text) for text in texts.values()}
    return texts if len(wordings) > 1 and max(map(len, wordings)) > 1 else {}


def learn_from_new_rows(model: Any, trained: Sequence[TokenRow], new: Sequence[TokenRow], labels: np.ndarray) -> None:
    """Moves a single-label model's last layer towards the labels of the `new` rows.

    The `trained` rows have the model's own probabilities as targets, which holds its other answers and its calibration.
    """
    features = _features(model, [*(trained[index] for index in _sample(len(trained))), *new], before_tanh=False)
    scale, layer = model.config.logit_scale, model.classifier.projection
    weights = {name: values.cpu() for name, values in layer.state_dict().items()}
    logits = functional.linear(features, **weights) * scale  # Without the offset, which corrects for skewed classes.
    targets = logits.softmax(1)
    targets[-len(new) :] = functional.one_hot(torch.from_numpy(labels).long(), logits.shape[1])

    def loss(outputs: Tensor) -> Tensor:
        return functional.cross_entropy(logits + outputs - outputs.mean(0), targets, reduction="sum")

    change = _fit_linear(features, logits.shape[1], loss, _UPDATE_PENALTY)
    layer.load_state_dict({name: values + change[name] / scale for name, values in weights.items()})


def _sample(count: int) -> list[int]:
    return np.sort(np.random.default_rng(0).permutation(count)[:_MOST_ROWS]).tolist()


def _features(model: Any, rows: Sequence[TokenRow], *, before_tanh: bool, progress: bool = False) -> Tensor:
    head, outputs = model.classifier, []
    with (head.output if before_tanh else head).register_forward_hook(lambda _, __, output: outputs.append(output)):
        vectors = run_model(
            model.eval(),
            rows,
            read=lambda _: outputs.pop() if before_tanh else outputs.pop()[0],
            progress="Fitting the head" if progress else None,
        )
    return torch.from_numpy(vectors)


@torch.autocast("cpu", enabled=False)
def _fit_linear(features: Tensor, width: int, loss: Callable[[Tensor], Tensor], penalty: float) -> dict[str, Tensor]:
    """The state of the linear layer whose outputs minimise `loss`, so that one fit serves every kind of problem."""
    centre = features.mean(0)
    norm = (features - centre).square().sum(1).mean().sqrt().clamp(min=1e-3)
    inputs = (features - centre) / norm
    weight, bias = torch.zeros(width, inputs.shape[1], requires_grad=True), torch.zeros(width, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=100, history_size=10, line_search_fn="strong_wolfe")

    def total() -> Tensor:
        optimizer.zero_grad()
        value = loss(inputs @ weight.T + bias) + penalty / 2 * weight.square().sum()
        value.backward()
        return value

    optimizer.step(total)
    return {"weight": (weight / norm).detach(), "bias": (bias - weight @ centre / norm).detach()}
