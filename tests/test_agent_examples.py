"""The examples that train an outside harness through `sampler.chat()`."""

import asyncio
import json
import os
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from jaxrl.data.types import Problem
from tests import tiny_runs
from tests.rollout import chatting
from tests.test_examples import EXAMPLES, run_example, short_run


def test_an_agent_that_knows_only_the_openai_client_learns(tiny_folder, tmp_path, monkeypatch):
    pytest.importorskip("openai")
    assert "jaxrl" not in (EXAMPLES / "guessing_agent.py").read_text()
    monkeypatch.syspath_prepend(EXAMPLES)
    flags = ["--config.steps=12", "--config.optimizer.learning_rate=2e-2", "--config.rollout.prompts_per_step=2"]
    lines = run_example("openai_agent.py", [*short_run(tiny_folder, tmp_path), *flags])["lines"][1:]
    rewards = [line["reward/mean"] for line in lines]
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.1
    assert max(line["mismatch/max_logprob_gap"] for line in lines if line["groups/kept"] and line["grad_norm"]) < 1e-3
    assert not any(line["response/episode_errors"] for line in lines)
    longest = max((each["messages"] for each in tiny_runs.lines(tmp_path / "trajectories/step_000001.jsonl")), key=len)
    assert [message["role"] for message in longest] == ["assistant", "user", "assistant", "user", "assistant"]


@pytest.fixture
def glossary(shared_data, monkeypatch):
    """An environment from verifiers' own repository. Its tool is an MCP server, and its harness a subprocess."""
    pytest.importorskip("verifiers")
    folder = shared_data / "verifiers"
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    if not (folder / "glossary").exists() or not shutil.which("uv"):  # verifiers would download uv
        pytest.skip("needs uv, and ../shared/data/verifiers")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    return "glossary"


@pytest.mark.slow
def test_an_environment_of_verifiers_runs_its_tool_and_gives_its_reward(glossary):
    example = runpy.run_path(str(EXAMPLES / "verifiers_environment.py"))
    episode = example["make_episode"](glossary, list(example["load"](glossary).taskset))
    chat = chatting.make_chat()
    call = {"name": "facts_lookup", "arguments": {"name": "Ada Lovelace"}}
    calling = f"<think>Hm.</think><tool_call>{json.dumps(call)}</tool_call><|im_end|>"

    async def repeat_the_result(prompt):
        return prompt.partition("<|im_start|>tool ")[2].partition("<|im_start|>")[0]

    sampler = chatting.turns_of(chat, chatting.Saying(chat, calling, repeat_the_result))
    (sequence,), reward = asyncio.run(episode(sampler, Problem(0, np.ones(1), "", {"task": 0})))
    assert reward == 1
    assert chatting.trained_text(chat, sequence) == calling + "the first computer programmer<|im_end|>"
