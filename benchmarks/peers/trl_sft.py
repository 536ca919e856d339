"""TRL's `SFTTrainer` on CPU, with its defaults and the loss on the assistant's turns."""

import tempfile
from typing import Any

import datasets
import transformers
import trl

from benchmarks import turns


class TimedTrainer(trl.SFTTrainer):
    """Keeps the batch of the step in progress, for `TakeTurns` to report."""

    def training_step(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        real = inputs["attention_mask"].float().mean().item() if "attention_mask" in inputs else 1.0
        self.counts = {"tokens/trained": int((inputs["labels"] != -100).sum()), "tokens/padding": 1 - real}
        return super().training_step(model, inputs, *args, **kwargs)


class TakeTurns(transformers.TrainerCallback):
    def __init__(self, trainer: TimedTrainer) -> None:
        self.trainer = trainer

    def on_step_end(self, *_: Any, **__: Any) -> None:
        turns.end_step(self.trainer.counts)


def measure(model: str, data: str, template: str, dtype: str, batch_size: int, padding_free: bool, steps: int) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = template
    with tempfile.TemporaryDirectory() as folder:
        settings = trl.SFTConfig(
            folder,
            max_steps=steps,
            per_device_train_batch_size=batch_size,
            train_sampling_strategy="sequential",
            assistant_only_loss=True,
            padding_free=padding_free,
            max_length=None,
            model_init_kwargs={"dtype": "float32"},
            bf16=dtype == "bfloat16",
            use_cpu=True,
            save_strategy="no",
            report_to="none",
        )
        rows = datasets.Dataset.from_json(data, cache_dir=folder)
        trainer = TimedTrainer(model, settings, train_dataset=rows, processing_class=tokenizer)
        trainer.add_callback(TakeTurns(trainer))
        trainer.train()
