"""Checks that training learns, in bfloat16 and with no download:  python -m gpu.learning [--small]

A random model is fine-tuned on sums of two digits, answered as `It is 12.` Three in five of those answers are guesses,
so it learns the format and is mostly wrong. Reinforcement learning from there then has to raise its accuracy.
Both stages are scored on the sums that they train on: this checks the trainer, and not how well a model generalises.
"""

import argparse
import itertools
import json
import logging
import re
import string
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models

import jaxrl
from benchmarks.models import random_llama
from jaxrl.config import Config, EvalConfig, MemoryConfig, ModelConfig, OptimizerConfig, RolloutConfig, SFTConfig
from jaxrl.rewards.types import Response

FORMAT = re.compile(r"It is (\d\d?)\.")
# A model that has not learned has 0% in the format. One that knows only the format gets at most 8% right, and the data
# gives 40%. With some 600 samples, the standard error of an accuracy is 2 points, and that of a gain is 3.
LEAST_IN_FORMAT = 0.85
LEAST_ACCURACY_AFTER_SFT = 0.2
LEAST_GAIN = 0.25
_EVALUATED_SAMPLES = 600


class Size(NamedTuple):
    width: int
    digits: int  # how many of them the sums use
    sft_steps: int
    sft_batch: int
    rl_steps: int
    sft_rate: float = 3e-3
    rl_rate: float = 3e-4


FULL = Size(width=128, digits=7, sft_steps=800, sft_batch=50, rl_steps=30, rl_rate=2e-4)
SMALL = Size(width=64, digits=5, sft_steps=250, sft_batch=50, rl_steps=25)


class Outcome(NamedTuple):
    loss_before: float
    loss_after: float
    in_format: float  # after fine-tuning
    accuracy_after_sft: float
    accuracy_after_rl: float

    def failures(self) -> list[str]:
        needed = {
            f"fine-tuning puts {LEAST_IN_FORMAT:.0%} of the responses in the format": self.in_format >= LEAST_IN_FORMAT,
            f"fine-tuning gets {LEAST_ACCURACY_AFTER_SFT:.0%} right": self.accuracy_after_sft
            >= LEAST_ACCURACY_AFTER_SFT,
            f"RL gains {100 * LEAST_GAIN:.0f} points": self.accuracy_after_rl >= self.accuracy_after_sft + LEAST_GAIN,
        }
        return [claim for claim, holds in needed.items() if not holds]


def learn(size: Size, folder: Path, seed: int = 0) -> Outcome:
    """Runs both stages in `folder`."""
    model = ModelConfig(path=str(_write_model(folder / "model", size.width, seed)), dtype="bfloat16")
    pairs = itertools.product(range(size.digits), repeat=2)
    problems = [{"question": f"{a}+{b}", "answer": a + b} for a, b in pairs]

    sft = Config(str(folder / "sft"), size.sft_steps, seed, model=model, sft=SFTConfig(True, batch_size=size.sft_batch))
    sft.optimizer = OptimizerConfig(size.sft_rate, "linear", warmup_steps=20, final_fraction=0.1, b2=0.98)
    sft.data.train = sft.data.eval = _demonstrations(problems, seed)
    sft.memory = MemoryConfig(remat="none")
    sft.checkpoint.every = 0
    sft_lines = jaxrl.train(sft)

    model.init_from = sft.run_dir
    rl = Config(str(folder / "rl"), size.rl_steps, seed, model=model, memory=sft.memory, checkpoint=sft.checkpoint)
    rl.optimizer = OptimizerConfig(size.rl_rate, "linear", final_fraction=0.2)
    rl.rollout = RolloutConfig(prompts_per_step=12, samples_per_prompt=8, max_new_tokens=12, slots=96)
    rl.eval = EvalConfig(samples_per_prompt=_EVALUATED_SAMPLES // len(problems))
    rl.data.train = rl.data.eval = problems
    rl.reward.name = _is_right
    rl.reward.workers = 0
    rl_lines = jaxrl.train(rl)

    saved = (folder / "rl/evaluations/step_000000.jsonl").read_text().splitlines()
    return Outcome(
        loss_before=sft_lines[0]["eval/loss"],
        loss_after=sft_lines[-1]["eval/loss"],
        in_format=fmean(bool(FORMAT.fullmatch(json.loads(line)["response"])) for line in saved),
        accuracy_after_sft=rl_lines[0]["eval/accuracy"],
        accuracy_after_rl=rl_lines[-1]["eval/accuracy"],
    )


def _is_right(response: Response) -> float:
    found = FORMAT.fullmatch(response.text)
    return float(bool(found) and found[1] == response.answer)


def _demonstrations(problems: list[dict], seed: int) -> list[dict[str, str]]:
    rng = np.random.default_rng(seed)
    return [
        {"prompt": problem["question"], "completion": f"It is {answer}."}
        for problem in problems
        for answer in (problem["answer"], problem["answer"], *rng.integers(90, 100, 3))
    ]


def _write_model(folder: Path, width: int, seed: int) -> Path:
    """A Llama of two layers, with a token for each character."""
    symbols = ["</s>", " ", *string.digits, *string.ascii_letters[:48], *"+=.?"]
    tensors, config = random_llama(width, 2, len(symbols), np.random.default_rng(seed))
    tokenizer = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "</s>",
        "chat_template": "{% for m in messages %}{{ m.content }}{{ '=' if m.role == 'user' else '</s>' }}{% endfor %}",
    }
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return folder


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true", help="a size for a CPU")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.getLogger("jaxrl").setLevel(logging.ERROR)  # It would print every step, and warn that nothing is held out.
    started_at = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="jaxrl-learning-") as folder:
        outcome = learn(SMALL if arguments.small else FULL, Path(folder), arguments.seed)
    print(
        f"Fine-tuning: loss {outcome.loss_before:.2f} to {outcome.loss_after:.2f}, "
        f"{outcome.in_format:.0%} in the format, {outcome.accuracy_after_sft:.0%} right. "
        f"Then RL: {outcome.accuracy_after_rl:.0%} right. {time.monotonic() - started_at:.0f} s in all."
    )
    for claim in outcome.failures():
        print(f"Failed: it is not so that {claim}.", file=sys.stderr)
    return 1 if outcome.failures() else 0


if __name__ == "__main__":
    sys.exit(main())
