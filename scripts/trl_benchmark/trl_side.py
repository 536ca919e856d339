"""TRL's half of the benchmark, run in TRL's own environment. Writes metrics.jsonl as jaxrl does."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import datasets
import transformers
import trl
from reward import noise


class StepLog(transformers.TrainerCallback):
    def __init__(self, file: Path) -> None:
        self.file = file

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.began = time.monotonic()

    def on_step_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
        line = {"step": state.global_step, "time/step": time.monotonic() - self.began, "tokens/sampled": sum(lengths)}
        lengths.clear()
        with self.file.open("a") as file:
            print(json.dumps(line), file=file)


def rewards(completion_ids: list[list[int]], **_: Any) -> list[float]:
    lengths.extend(map(len, completion_ids))
    return [noise(tokens) for tokens in completion_ids]


lengths: list[int] = []
work = json.loads(sys.argv[1])
questions = datasets.Dataset.from_json(work["data"])["question"]
settings = trl.GRPOConfig(
    work["run_dir"],
    max_steps=work["steps"],
    num_generations=work["samples"],
    per_device_train_batch_size=work["samples"],
    gradient_accumulation_steps=work["prompts"],
    max_completion_length=work["new_tokens"],
    learning_rate=work["learning_rate"],
    shuffle_dataset=False,
    gradient_checkpointing=False,
    model_init_kwargs={"dtype": "float32"},
    bf16=work["dtype"] == "bfloat16",
    use_cpu=True,
    save_strategy="no",
    report_to="none",
)
prompts = datasets.Dataset.from_dict({"prompt": [[{"role": "user", "content": question}] for question in questions]})
log = StepLog(Path(work["run_dir"]) / "metrics.jsonl")
trl.GRPOTrainer(work["model"], rewards, settings, train_dataset=prompts, callbacks=[log]).train()
