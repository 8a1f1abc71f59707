"""Opens whatever the user named as the model."""

import os
import re
from pathlib import Path

from maxpoolbert.errors import UserError
from maxpoolbert.files import whole_model_in
from maxpoolbert.inference.classifier import Classifier
from maxpoolbert.inference.exported import ExportedClassifier, is_export

type ModelSource = str | os.PathLike[str]


def load_classifier(model: ModelSource | Classifier) -> Classifier:
    """From a checkpoint folder, a Hub repository's id, or an export's folder."""
    if isinstance(model, Classifier):
        return model
    path = whole_model_in(Path(model))
    if is_export(path):
        return ExportedClassifier.load(path)
    is_hub_id = isinstance(model, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model) and not path.exists()
    if not is_hub_id and not (path / "config.json").is_file():
        raise UserError(f"There is no model at {model}. Name a folder that train or export wrote, or a Hub id.")

    from maxpoolbert.inference.checkpoint import CheckpointClassifier

    return CheckpointClassifier.load(os.fspath(model if is_hub_id else path))
