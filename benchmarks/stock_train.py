"""What a careful user of stock transformers writes: dynamic padding, no checkpoints, then scoring and saving."""

import json
import sys
from pathlib import Path

import datasets
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_bytes())
    torch.backends.cuda.enable_cudnn_sdp(job["cudnn_attention"])
    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    model = AutoModelForSequenceClassification.from_pretrained(job["model"], num_labels=job["num_labels"])
    if job["use_lora"]:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", target_modules="all-linear", r=8, lora_alpha=16))
    train, validation = (
        datasets.Dataset.from_dict(job[split]).map(
            lambda rows: tokenizer(*zip(*rows["texts"], strict=True), truncation=True, max_length=job["length"]),
            batched=True,
        )
        for split in ("train", "validation")
    )
    use_cpu = not torch.accelerator.is_available()
    arguments = TrainingArguments(
        use_cpu=use_cpu, save_strategy="no", per_device_eval_batch_size=64, **job["arguments"]
    )
    trainer = Trainer(model, arguments, train_dataset=train, processing_class=tokenizer)
    trainer.save_metrics("train", trainer.train().metrics)
    trainer.predict(validation)
    trainer.save_model()
