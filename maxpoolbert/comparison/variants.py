"""Says which flags make a run a different run, in a form that is the same on every machine."""

import hashlib
import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from configuration_maxpoolbert import HEADS, MaxPoolBertConfig
from maxpoolbert.comparison.records import Variant, digest_of
from maxpoolbert.comparison.tasks import DATA_FLAGS
from maxpoolbert.errors import explained
from maxpoolbert.pretrained import download_options
from maxpoolbert.training.building import stored_config
from maxpoolbert.training.folder import is_model_file
from maxpoolbert.training.options import Options
from maxpoolbert.training.recipes import REVISIONS
from maxpoolbert.training.request import Request

_NAMED_FILES = ("model_name_or_path", "tokenizer_name", "config_name")
_LORA = ("lora_rank", "lora_alpha", "lora_dropout")
_NOT_PASSED_ON = (*DATA_FLAGS, "do_train", "do_eval")
# No result depends on these. Any other flag counts, so a new one is never pooled by mistake.
_INCIDENTAL = (
    *("cache_dir", "token", "trust_remote_code", "model_revision", "use_cpu", "local_rank", "push_to_hub"),
    *("use_fast_tokenizer", "overwrite_cache", "preprocessing_num_workers", "ignore_mismatched_sizes"),
    *("report_to", "run_name", "project", "disable_tqdm", "skip_memory_metrics", "save_total_limit"),
    *("dataloader_num_workers", "dataloader_pin_memory", "dataloader_persistent_workers", "dataloader_prefetch_factor"),
)
_INCIDENTAL_STARTS = ("log_", "logging_", "hub_", "trackio_", "ddp_", "resume_", "overwrite_")


class Variants:
    """Looks each backbone up once, however many variants use it."""

    def __init__(self) -> None:
        self._versions: dict[tuple[str, str], str] = {}
        self._configs: dict[str, dict[str, Any]] = {}

    def settle(self, given: Mapping[str, Any]) -> tuple[Variant, dict[str, Any]]:
        """The variant that these flags ask for, and the flags that train exactly it."""
        flags = {name: value for name, value in given.items() if value is not None and name not in _NOT_PASSED_ON}
        size = flags.pop("train_size", None)
        options = Request.from_flags(flags).options
        flags |= {name: getattr(options, name) for name in ("model_name_or_path", "recipe", *_LORA)}
        versions = {name: self._version(name, options) for name in _NAMED_FILES if name in flags}
        backbone = versions["model_name_or_path"]
        if not Path(options.model_name_or_path).exists():  # The branch may move while the grid runs.
            flags["model_revision"] = backbone.rpartition("@")[2]
        if backbone not in self._configs:
            self._configs[backbone] = stored_config(options)

        head, usual = HEADS[flags["head"]], inspect.signature(MaxPoolBertConfig.__init__).parameters
        applies = head.settings
        flags = {name: self._configs[backbone].get(name, usual[name].default) for name in applies} | flags
        applies |= dict.fromkeys(_LORA, options.use_lora)
        flags = {name: value for name, value in flags.items() if applies.get(name, True)}

        settings = {
            name: stored
            for name, value in (flags | {"train_size": size}).items()
            if name not in _INCIDENTAL and not name.startswith(_INCIDENTAL_STARTS)
            if (stored := setting(name, value)) is not None
        }
        return Variant(settings, versions | {"recipe": f"{options.recipe}@{REVISIONS[options.recipe]}"}), flags

    def _version(self, flag: str, options: Options) -> str:
        name = getattr(options, flag)
        revision = options.model_revision if flag == "model_name_or_path" else "main"
        if (name, revision) not in self._versions:
            with explained(f"Cannot load {name}", f"Check --{flag}, the network and `hf auth login`."):
                if Path(name).exists():
                    version = f"files@{_content(Path(name))}"
                else:
                    found = download_options(name, revision, **options.hub_options())["revision"]
                    version = f"{name}@{getattr(found, 'resolved', found)}"
            self._versions[name, revision] = version
        return self._versions[name, revision]


def setting(name: str, value: Any) -> Any:
    """A flag's value as it is stored: plain JSON, with 3.0 as 3, and a local model by its folder's name.

    None if it is as good as left out, so that a later version's new flags leave stored runs as they are.
    """
    if name not in ("model_name_or_path", "recipe", *_LORA) and value == getattr(Options, name, None):
        return None
    if name in _NAMED_FILES and (Path(value).exists() or Path(value).is_absolute()):
        return Path(value).resolve().name
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return json.loads(json.dumps(value, default=str))


def _content(path: Path) -> str:
    """A digest of the files that a model is loaded from. Its card and reports do not count."""
    files = [file for file in path.glob("*") if is_model_file(file.name) or file.name.startswith("pytorch_model")]
    digests = {}
    for file in [path] if path.is_file() else [file for file in files if file.suffix not in (".md", ".py")]:
        with file.open("rb") as stream:
            digests[file.name] = hashlib.file_digest(stream, "sha256").hexdigest()
    return digest_of(digests)
