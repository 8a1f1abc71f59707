"""Which words drove a prediction, and which layers won the head's maximum."""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches

import numpy as np

from maxpoolbert.errors import UserError
from maxpoolbert.inference import rendering
from maxpoolbert.inference.classifier import Prediction
from maxpoolbert.inference.loading import ModelSource, load_classifier
from maxpoolbert.inference.occlusion import deletion_effects
from maxpoolbert.problems import Problem, decide, probabilities
from maxpoolbert.tables import MAX_CELL_CHARACTERS
from maxpoolbert.tables.table import folded, well_formed
from maxpoolbert.tokens import Texts, TokenRow, clean_text, tokenize

# Spaces separate words, except in Chinese and Japanese, where each character counts as one.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")

# One explanation reads about this many tokens, or makes the fewest passes if that is more. So time is linear in length.
TOKEN_BUDGET = 65_536
FEWEST_PASSES = 64


@dataclass(frozen=True)
class Word:
    text: str
    part: int  # 0 in the text, 1 in the second text of a pair.
    start: int  # The word is `texts[part][start:end]`.
    end: int
    importance: float  # How far the label's log-odds, or a regression's value, falls when the word is deleted.


@dataclass(frozen=True)
class Explanation:
    texts: Texts
    prediction: Prediction
    confidence: float | None
    label: str | None  # The label that the importances are about. None for a regression.
    score: float  # That label's probability, or the regression's value.
    words: list[Word]  # In reading order.
    layer_shares: dict[int, float]  # By layer, counted from 1. Empty for an export, or a head without a maximum.
    unread_words: int  # Words past the length that the model cuts texts to. They are not in `words`.

    def to_terminal(self, *, color: bool | None = None) -> str:
        """By default there is colour if standard output is a terminal and NO_COLOR is not set."""
        return rendering.to_terminal(self, color=color)

    def to_html(self) -> str:
        """A page that needs no other file."""
        return rendering.to_html(self)


def explain(model: ModelSource, text: str, text_pair: str | None = None, *, label: str | None = None) -> Explanation:
    """Explains the predicted label, or `label`. For many texts, an `Explainer` loads the model once."""
    return Explainer(model).explain(text, text_pair, label=label)


class Explainer:
    def __init__(self, model: ModelSource) -> None:
        self.classifier = load_classifier(model)

    def explain(self, text: str, text_pair: str | None = None, *, label: str | None = None) -> Explanation:
        classifier, texts = self.classifier, tuple(well_formed(part) for part in (text, text_pair) if part is not None)
        classifier.check_text_count(len(texts))
        if not any(map(str.strip, texts)):
            raise UserError("The text is empty, so there is nothing to explain.")
        if max(map(len, texts)) > MAX_CELL_CHARACTERS:
            raise UserError(f"The text has more than {MAX_CELL_CHARACTERS:,} characters. Shorten it.")
        [row], was_cut = self._tokenize([texts])
        logits = classifier.logits([row])
        scores = probabilities(logits, classifier.problem)
        target = self._target(scores, label)
        read = self._part_read(texts, row) if was_cut else texts
        words = _words(read)

        def effects_of(spans: list[range]) -> np.ndarray:
            rows, _ = self._tokenize([_without(read, words[span.start : span.stop]) for span in spans])
            return self._evidence(logits, target) - self._evidence(classifier.logits(rows), target)

        passes = max(TOKEN_BUDGET // len(row["input_ids"]), FEWEST_PASSES)
        effects = deletion_effects(len(words), effects_of, passes=passes).tolist() if words else []
        [[(prediction, confidence)]] = classifier.answers(logits)
        return Explanation(
            texts=texts,
            prediction=prediction,
            confidence=confidence,
            label=None if classifier.problem is Problem.REGRESSION else classifier.labels[target],
            score=float(scores[0, target]),
            words=[
                Word(texts[part][start:end], part, start, end, effect)
                for (part, start, end), effect in zip(words, effects, strict=True)
            ],
            layer_shares=classifier.layer_shares(row),
            unread_words=len(_words(texts)) - len(words),
        )

    def _tokenize(self, rows: Sequence[Texts]) -> tuple[list[TokenRow], int]:
        """As `predict` would read the texts from a table."""
        cleaned = [tuple(clean_text(unicodedata.normalize("NFC", text)) for text in texts) for texts in rows]
        return tokenize(self.classifier.tokenizer, cleaned)

    def _target(self, scores: np.ndarray, label: str | None) -> int:
        labels, problem = self.classifier.labels, self.classifier.problem
        if label is None and problem is Problem.MULTI_LABEL:  # The likeliest label that applies, if any does.
            return int((scores + decide(scores, problem, self.classifier.thresholds)).argmax())
        if label is None:
            return int(scores.argmax())
        if problem is Problem.REGRESSION:
            raise UserError("A regression model has no labels. Leave out --label.")
        if matches := [index for index, name in enumerate(labels) if folded(name) == folded(label)]:
            return labels.index(label) if label in labels else matches[0]
        closest = ", ".join(get_close_matches(label, labels, n=5, cutoff=0))
        raise UserError(f"The model has no label {label!r}. The closest choices for --label are {closest}.")

    def _evidence(self, logits: np.ndarray, target: int) -> np.ndarray:
        """Log-odds, which still move where a probability has saturated."""
        logits = logits.astype(np.float64)
        if self.classifier.problem is Problem.SINGLE_LABEL:
            return logits[:, target] - np.logaddexp.reduce(np.delete(logits, target, axis=1), axis=1)
        return logits[:, target]

    def _part_read(self, texts: Texts, row: TokenRow) -> Texts:
        """The shortest starts of the texts that give the same tokens. Deleting from them lets no unread word in."""

        def shortened(texts: Texts, part: int) -> Texts:
            def up_to(end: int) -> Texts:
                return *texts[:part], texts[part][:end], *texts[part + 1 :]

            def is_enough(end: int) -> bool:
                return np.array_equal(self._tokenize([up_to(end)])[0][0]["input_ids"], row["input_ids"])

            ends = [*(word.end() for word in WORD.finditer(texts[part])), len(texts[part])]
            return up_to(ends[bisect_left(ends, True, key=is_enough)])

        for part in range(len(texts)):
            texts = shortened(texts, part)
        return texts


def _words(texts: Texts) -> list[tuple[int, int, int]]:
    """Each word's part, start and end."""
    return [(part, *word.span()) for part, text in enumerate(texts) for word in WORD.finditer(text)]


def _without(texts: Texts, words: list[tuple[int, int, int]]) -> Texts:
    """The texts without a run of words, and without the doubled space that a byte-level tokenizer would see."""
    shorter = list(texts)
    for part, text in enumerate(texts):
        if spans := [(start, end) for owner, start, end in words if owner == part]:
            before, after = text[: spans[0][0]], text[spans[-1][1] :]
            shorter[part] = before + (after.lstrip(" ") if before[-1:].isspace() else after)
    return tuple(shorter)
