"""The bytes that a real server reads for the delta of the 100th Adam step at 1e-6, and whether it gives the same model.

python benchmarks/fleet/delta.py smollm | random

The gradients are the train step's own: two made-up answers to an arithmetic question, with advantages of 1 and -1.
"""

import argparse
import json
import re
import tempfile
from pathlib import Path

import numpy as np
from common import SMOLLM, load, post, random_model, server

from jaxrl.config import Config, MemoryConfig, ModelConfig
from jaxrl.data.arithmetic import arithmetic_rows
from jaxrl.hosts.allocator import keep_freed_memory
from jaxrl.hosts.process import configure_process
from jaxrl.learner.learner import Learner
from jaxrl.learner.optimizer import TrainState
from jaxrl.learner.packing import PackingSpec, pack
from jaxrl.learner.state import describe_state
from jaxrl.models import weights
from jaxrl.models.checkpoints.reader import HFCheckpoint
from jaxrl.models.transformer import Params
from jaxrl.planning.shapes import build_model
from jaxrl.rollout.types import Trajectory
from jaxrl.samplers.types import Sequence
from jaxrl.weights.publisher import Publisher
from jaxrl_sglang.store import Reader, Store, as_bits, new_version


def train(pretrained: HFCheckpoint, steps: int, publisher: Publisher) -> tuple[list[str], Params]:
    """Publishes the last two steps."""
    config, tokenizer, rng = Config(memory=MemoryConfig(remat="none")), pretrained.tokenizer(), np.random.default_rng(0)
    model, versions = build_model(config, pretrained.arch), []
    described = describe_state(model, config)
    state = TrainState(weights.load(model, pretrained, described.params), weights.zeros(described.adam))
    learner, spec = Learner(model, config, 1, state, {}, {}), PackingSpec(128, 1, None, 2, 64, pretrained.arch.vocab)
    for step, row in enumerate(arithmetic_rows("train")[:steps], 1):
        prompt, made = np.array(tokenizer.encode(row["question"])), []
        for answer in (row["answer"], rng.integers(100)):
            tokens = np.array(tokenizer.encode(f" The answer is {answer}."))
            zeros = np.zeros(len(tokens))
            made.append(Trajectory((Sequence(prompt, tokens, zeros, zeros == 0, zeros, "stop"),)))
        learner.stage(pack(made, [1, -1], spec)._replace(learning_rate=np.float32(1e-6)))
        learner.update()
        if step >= steps - 1:
            versions.append(publisher.publish(learner.policy, new_version(step)).result().version)
    return versions, learner.policy


def main(folder: Path, path: str, steps: int) -> None:
    pretrained, store = HFCheckpoint(path), folder / "store"
    model = build_model(Config(model=ModelConfig(dtype="bfloat16")), pretrained.arch)
    (base, delta), params = train(pretrained, steps, Publisher(model, str(store), 25, 60))
    whole = Publisher(model, str(store), 1, 60).publish(params, new_version(steps)).result()

    def bits(version: str) -> np.ndarray:
        boxes = {name: {tuple((0, n) for n in (*a.stack, *a.shape))} for name, a in whole.arrays.items()}
        reader = Reader(whole.arrays, boxes)
        reader.read(Store(str(store)), version)
        return np.concatenate([as_bits(block).ravel().view("u2") for block in reader.blocks.values()])

    wanted = bits(whole.version)
    print(f"weights that changed in the step: {np.mean(bits(base) != wanted):.2%}")
    print(f"base + delta equals the whole version, bit for bit: {np.array_equal(bits(delta), wanted)}")
    probe = {"input_ids": list(range(100, 132)), "return_logprob": True, "logprob_start_len": 0}
    probe["sampling_params"] = {"max_new_tokens": 1}
    with server(path, folder / "server.log", "--config.model.dtype=bfloat16") as url:
        seen = []
        for version in (base, delta, whole.version):
            load(url, store, version)
            seen.append(json.loads(post(url, "generate", probe))["meta_info"]["input_token_logprobs"])
    print(f"the server's log-probabilities equal the whole version's: {seen[1] == seen[2]}")
    print(f"the server's log-probabilities differ from the base's: {seen[1] != seen[0]}")
    read, held = map(
        int, re.search(rf"{delta}: read (\d+) bytes .* (\d+)\.", (folder / "server.log").read_text()).groups()
    )
    print(f"the server read {read:,} of {held:,} bytes: {read / held:.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["smollm", "random"])
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    configure_process()
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        path = (
            SMOLLM if arguments.model == "smollm" else str(random_model(Path(scratch) / "model", num_hidden_layers=8))
        )
        main(Path(scratch), path, arguments.steps)
