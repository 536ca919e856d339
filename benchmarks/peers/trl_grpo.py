"""TRL's `GRPOTrainer`, with no recomputation and one group in each micro-batch."""

import tempfile
from collections import Counter
from typing import Any

import datasets
import transformers
import trl
from trl.chat_template_utils import qwen3_template

from benchmarks import turns
from benchmarks.peers.reward import noise
from benchmarks.peers.search import search


class TakeTurns(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.counts = Counter[str]()  # of the step in progress

    def on_step_end(self, *_: Any, **__: Any) -> None:
        turns.end_step(dict(self.counts))
        self.counts.clear()


class CountingTrainer(trl.GRPOTrainer):
    counts: Counter[str]

    def _generate_single_turn(self, *arguments: Any, **options: Any) -> Any:
        sampled = super()._generate_single_turn(*arguments, **options)
        self.counts["tokens/sampled"] += sum(map(len, sampled[0]))
        return sampled


def measure(work: dict[str, Any], steps: int) -> None:
    def rewards(completion_ids: list[list[int]], **_: Any) -> list[float]:
        log.counts["tokens/in_responses"] += sum(map(len, completion_ids))
        return [noise(tokens) for tokens in completion_ids]

    log = TakeTurns()
    with tempfile.TemporaryDirectory() as folder:
        questions = datasets.Dataset.from_json(work["data"], cache_dir=folder)["question"]
        prompts = datasets.Dataset.from_dict({"prompt": [[{"role": "user", "content": text}] for text in questions]})
        settings = trl.GRPOConfig(
            folder,
            max_steps=steps,
            num_generations=work["samples"],
            per_device_train_batch_size=work["samples"],
            gradient_accumulation_steps=work["prompts"],
            max_completion_length=work["new_tokens"],
            max_tool_calling_iterations=work["turns"] - 1,
            learning_rate=work["learning_rate"],
            shuffle_dataset=False,
            gradient_checkpointing=False,
            model_init_kwargs={"dtype": "float32"},
            bf16=work["dtype"] == "bfloat16",
            use_cpu=not work["on_gpu"],
            save_strategy="no",
            report_to="none",
        )
        tools = _tools(work["model"]) if work["turns"] > 1 else {}
        trainer = CountingTrainer(work["model"], rewards, settings, train_dataset=prompts, callbacks=[log], **tools)
        trainer.counts = log.counts
        trainer.train()


def _tools(model: str) -> dict[str, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")
    tokenizer.response_template = qwen3_template  # which reads calls in the Hermes format
    return {"tools": [search], "processing_class": tokenizer}
