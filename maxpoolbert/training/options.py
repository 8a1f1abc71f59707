"""The training flags that `TrainingArguments` lacks. Imports nothing heavy, so that `--help` answers at once."""

from dataclasses import dataclass, field
from typing import Any

DEFAULT_BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"


def _flag(help: str, default: Any = None, **argparse_options: Any) -> Any:
    return field(default=default, metadata={"help": help, **argparse_options})


@dataclass(kw_only=True)
class Options:
    output_dir: str = _flag("Where the model, its scores and its report go.", "trainer_output")
    overwrite_output_dir: bool = _flag("Replace a model or another run's checkpoints in --output_dir.", False)
    recipe: str = _flag(
        "auto picks the settings from the data; standard is 2e-5, batch 32, 3 epochs, length 128.",
        "auto",
        choices=("auto", "standard"),
    )
    frozen_layers: int | None = _flag(
        "How many lower layers stay as they are. 0 freezes nothing. By default, the recipe chooses."
    )
    matching_loss: bool | None = _flag("For pairs: also learn which tokens both texts hold. On under auto.")
    cuda_graphs: bool = _flag("On one NVIDIA GPU, replay small batches' steps as CUDA graphs.", True)

    train_file: str | None = _flag("Labelled texts: CSV, TSV, JSON Lines, JSON, Parquet or xlsx.")
    validation_file: str | None = _flag("Rows to score on. Without it, they are cut from the training rows.")
    validation_share: float | None = _flag(
        "The share of rows to cut for that. By default 10%%, or 20%% of a small set."
    )
    test_file: str | None = _flag("Rows to predict after training, and to score if they have labels.")
    dataset_name: str | None = _flag("A dataset on the Hub, in place of files.")
    dataset_config_name: str | None = _flag("That dataset's configuration.")
    text_column: str | None = _flag("The column of texts. Inferred by default.")
    text_pair_column: str | None = _flag("The column of second texts, for pairs.")
    label_column: str | None = _flag("The column of labels, or several columns of 0 and 1 joined by commas.")
    problem_type: str | None = _flag("Inferred by default.", choices=("single_label", "multi_label", "regression"))
    task_name: str | None = _flag("A GLUE task: cola, sst2, mrpc, stsb, qqp, mnli, qnli, rte or wnli.")
    data_dir: str | None = _flag("The GLUE download that holds MRPC/, RTE/, ... Without it, GLUE comes from the Hub.")
    submission_file: str | None = _flag("The GLUE archive that --do_predict adds to; in --output_dir by default.")
    max_seq_length: int | None = _flag("Cut texts to this many tokens. GLUE is cut at 128; other data is read whole.")
    window_size: int | None = _flag("Longer texts are read in windows of this many tokens.")
    pad_to_max_length: bool = _flag(
        "Pad training batches to --max_seq_length, for compilers that want one shape.", False
    )
    max_train_samples: int | None = _flag("Use only the first training rows.")
    max_eval_samples: int | None = _flag("Use only the first validation rows.")
    max_predict_samples: int | None = _flag("Use only the first test rows.")

    model_name_or_path: str = _flag("A BERT-like encoder, or a fine-tuned checkpoint.", DEFAULT_BACKBONE)
    head: str | None = _flag("max_seq_mha (the default), max_cls, mha, or the controls cls, mean and mean_seq_mha.")
    num_pooled_layers: int | None = _flag("How many of the last layers are pooled; 3 by default.")
    num_pooling_heads: int | None = _flag("The head's number of attention heads; 4 by default.")
    use_lora: bool = _flag("Train LoRA adapters and the head, and leave the backbone's weights frozen.", False)
    lora_rank: int = _flag("The adapters' rank.", 8, aliases=("--lora_r",))
    lora_alpha: int = _flag("Updates are scaled by alpha / rank.", 16)
    lora_dropout: float = _flag("Dropout on the adapters' input.", 0.0)

    config_name: str | None = _flag("The backbone's config, if it is not stored with the weights.")
    tokenizer_name: str | None = _flag("The tokenizer, if it is not stored with the weights.")
    model_revision: str = _flag("The branch, tag or commit of --model_name_or_path.", "main")
    cache_dir: str | None = _flag("Where downloads are kept.")
    token: str | None = _flag("A Hub token. By default, the one from `hf auth login`.")
    trust_remote_code: bool = _flag("Let the tokenizer run code from its repository.", False)

    # The transformers example takes these, so its command lines run as they are.
    use_fast_tokenizer: bool = _flag("No effect: transformers 5 has one tokenizer for each model.", True)
    overwrite_cache: bool = _flag("No effect: tokens are not cached.", False)
    preprocessing_num_workers: int | None = _flag("No effect: tokenising uses every core.")
    ignore_mismatched_sizes: bool = _flag(
        "No effect: a checkpoint with other labels always gets a new last layer.", False
    )

    def hub_options(self) -> dict[str, Any]:
        return {"cache_dir": self.cache_dir, "token": self.token}
