"""Layer- and token-wise pooling heads for BERT-like text classifiers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from configuration_maxpoolbert import MaxPoolBertConfig as MaxPoolBertConfig
    from maxpoolbert.comparison.run import compare as compare
    from maxpoolbert.errors import UserError as UserError
    from maxpoolbert.inference.explanation import Explainer as Explainer
    from maxpoolbert.inference.explanation import explain as explain
    from maxpoolbert.inference.exporting import export as export
    from maxpoolbert.inference.prediction import predict as predict
    from maxpoolbert.inference.prediction import predict_to_file as predict_to_file
    from maxpoolbert.refreshing import refresh as refresh
    from maxpoolbert.training.hub import push as push
    from maxpoolbert.training.lora import load_adapter as load_adapter
    from maxpoolbert.training.own_trainer import recipe_trainer as recipe_trainer
    from maxpoolbert.training.run import train as train
    from modeling_maxpoolbert import MaxPoolBertForSequenceClassification as MaxPoolBertForSequenceClassification
    from modeling_maxpoolbert import MaxPoolBertModel as MaxPoolBertModel

# Names load on first use, so that `--help` and predictions from an export do not import torch.
_MODULES = {
    "MaxPoolBertConfig": "configuration_maxpoolbert",
    "MaxPoolBertForSequenceClassification": "modeling_maxpoolbert",
    "MaxPoolBertModel": "modeling_maxpoolbert",
    "UserError": "maxpoolbert.errors",
    "train": "maxpoolbert.training.run",
    "compare": "maxpoolbert.comparison.run",
    "recipe_trainer": "maxpoolbert.training.own_trainer",
    "refresh": "maxpoolbert.refreshing",
    "load_adapter": "maxpoolbert.training.lora",
    "push": "maxpoolbert.training.hub",
    "predict": "maxpoolbert.inference.prediction",
    "predict_to_file": "maxpoolbert.inference.prediction",
    "explain": "maxpoolbert.inference.explanation",
    "Explainer": "maxpoolbert.inference.explanation",
    "export": "maxpoolbert.inference.exporting",
}
__all__ = list(_MODULES)
__version__ = "0.3.0"


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'maxpoolbert' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
