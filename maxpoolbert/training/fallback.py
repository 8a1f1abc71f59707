"""Remembers the fitted start of a run, in case fine-tuning makes the model worse."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from torch import Tensor
from transformers import Trainer

from maxpoolbert.forward import run_model
from maxpoolbert.metrics import metric_names, score
from maxpoolbert.problems import decide, probabilities
from maxpoolbert.report.scores import is_clearly_better
from maxpoolbert.training.plan import Plan


@dataclass
class Start:
    plan: Plan
    head: dict[str, Tensor]
    answers: np.ndarray  # For the validation rows.

    @classmethod
    def record(cls, plan: Plan, trainer: Trainer) -> Self:
        weights = plan.model.named_parameters()
        head = {name: value.detach().cpu().clone() for name, value in weights if "classifier." in name}
        with trainer.accelerator.autocast():
            return cls(plan, head, _answers(plan, plan.model))

    def reason_to_return(self, trainer: Trainer, model: Any) -> str | None:
        """A note for the user, if the start beats the fine-tuned `model` by more than chance.

        On a few dozen rows it often leads by luck, and is then the worse model on new texts.
        """
        task, args = self.plan.task, self.plan.args
        main, labels = metric_names(task)[0], np.asarray(task.validation[""].labels)
        last = next((entry for entry in reversed(trainer.state.log_history) if f"eval_{main}" in entry), {})
        if last.get("step") != trainer.state.global_step or args.load_best_model_at_end:
            return None
        before, after = score(task, labels, self.answers)[main], last[f"eval_{main}"]
        if after >= before:
            return None
        if not is_clearly_better(task, labels, self.answers, _answers(self.plan, model.to(args.device))):
            return None
        return (
            f"Fine-tuning lowered the validation {main} from {before:.3f} to {after:.3f}, "
            "so the saved model is its starting point: the fitted head on the untouched backbone."
        )


def _answers(plan: Plan, model: Any) -> np.ndarray:
    problem = plan.task.problem
    return decide(probabilities(run_model(model, plan.validation_rows[""]), problem), problem)
