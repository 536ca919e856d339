"""Tunix's `GRPOLearner` with its own sampler: all of a step's responses at once, and one group in each micro-batch."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from transformers import AutoTokenizer
from tunix.models.llama3 import model as llama
from tunix.models.llama3.params import create_model_from_safe_tensors
from tunix.rl import rl_cluster
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.rollout.base_rollout import RolloutConfig

from benchmarks import turns
from benchmarks.peers.reward import noise


def load(folder: str, mesh: jax.sharding.Mesh, dtype: str) -> llama.Llama3:
    hf = json.loads((Path(folder) / "config.json").read_text())
    config = llama.ModelConfig(
        num_layers=hf["num_hidden_layers"],
        vocab_size=hf["vocab_size"],
        embed_dim=hf["hidden_size"],
        hidden_dim=hf["intermediate_size"],
        num_heads=hf["num_attention_heads"],
        head_dim=hf["hidden_size"] // hf["num_attention_heads"],
        num_kv_heads=hf["num_key_value_heads"],
        rope_theta=hf["rope_theta"],
        norm_eps=hf["rms_norm_eps"],
        weight_tying=hf["tie_word_embeddings"],
    )
    # Version 0.1.8 never reads `rope_theta`, and so would sample from another model.
    llama.apply_rope = partial(llama.apply_rope, rope_theta=config.rope_theta)
    with jax.set_mesh(mesh):
        return create_model_from_safe_tensors(folder, config, mesh, np.dtype(dtype))


def measure(work: dict[str, Any], steps: int) -> None:
    # Tunix masks the padding token wherever it stands, and SmolLM2's is also its end of a turn.
    tokenizer = AutoTokenizer.from_pretrained(work["model"], pad_token="<|endoftext|>")
    each, lines = work["prompts"], Path(work["data"]).read_text().splitlines()
    chats = [[{"role": "user", "content": json.loads(line)["question"]}] for line in lines[: each * steps]]
    prompts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    longest = max(len(tokenizer.encode(prompt)) for prompt in prompts) + 1  # its sampler adds a first token

    mesh = jax.make_mesh((1, 1), ("fsdp", "tp"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    training = rl_cluster.RLTrainingConfig(
        actor_optimizer=optax.adamw(work["learning_rate"]),
        eval_every_n_steps=10**6,
        max_steps=steps,
        mini_batch_size=each,
        train_micro_batch_size=1,
        rollout_micro_batch_size=each,
        compute_logps_micro_batch_size=each,
    )
    rollout = RolloutConfig(
        max_tokens_to_generate=work["new_tokens"],
        max_prompt_length=longest,
        kv_cache_size=longest + work["new_tokens"],
        temperature=1.0,
        top_p=1.0,
        eos_tokens=[tokenizer.eos_token_id],
    )
    meshes = dict.fromkeys((rl_cluster.Role.ACTOR, rl_cluster.Role.REFERENCE, rl_cluster.Role.ROLLOUT), mesh)
    cluster = rl_cluster.ClusterConfig(
        role_to_mesh=meshes, rollout_engine="vanilla", training_config=training, rollout_config=rollout
    )
    model = load(work["model"], mesh, work["dtype"])
    engine = rl_cluster.RLEngine(actor=model, tokenizer=tokenizer, cluster_config=cluster)
    generate = engine.generate
    tokens: list[int] = []

    def end_step() -> None:
        jax.block_until_ready(nnx.state(engine.actor_trainer.model))
        turns.end_step({"tokens/sampled": tokens[-1]})

    def start_step(*arguments: Any, **options: Any) -> Any:
        if tokens:
            end_step()
        sampled = generate(*arguments, **options)
        tokens.append(sum(min(len(ids) + 1, work["new_tokens"]) for ids in sampled.tokens))  # it drops the end token
        return sampled

    def rewards(completions: list[str], **_: Any) -> list[float]:
        return [noise(list(text.encode())) for text in completions]

    engine.generate = start_step
    learner = GRPOLearner(engine, GRPOConfig(num_generations=work["samples"], num_iterations=1, beta=0.0), rewards)
    learner.train([{"prompts": np.array(prompts[i * each : (i + 1) * each])} for i in range(steps)])
    end_step()
    if not len(tokens) == engine.actor_trainer.train_steps == steps:
        raise SystemExit(f"Tunix sampled {len(tokens)} times and made {engine.actor_trainer.train_steps} updates.")
