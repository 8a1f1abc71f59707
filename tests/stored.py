"""What release 0.1.0 wrote in format 1: a LoRA run's checkpoint and adapter, its backbone, and its ONNX export.

The files in `fixtures/model-1` never change. As after a push, the adapter's record names no backbone.
"""

import json
from pathlib import Path

FOLDER = Path(__file__).parent / "fixtures/model-1"
BACKBONE, CHECKPOINT, EXPORT = FOLDER / "backbone", FOLDER / "checkpoint", FOLDER / "export"
_EXPECTED = json.loads((FOLDER / "expected.json").read_bytes())
# The last text is longer than the backbone's window.
TEXTS, LABELS, LOGITS = _EXPECTED["texts"], _EXPECTED["labels"], _EXPECTED["logits"]
