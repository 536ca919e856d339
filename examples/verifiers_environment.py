"""Trains on an installed environment of `verifiers`, unchanged:

    python examples/verifiers_environment.py TASKSET [--config.KEY=VALUE]

Its harness and tools run as subprocesses on this machine, with no sandbox.
"""

import itertools
import os
import sys
import uuid

import verifiers.v1 as vf

import jaxrl
from jaxrl.flags import load_config

MOST_TASKS = 1000
# `null` is verifiers' plain loop of chat and tools. Its default runtime would be a cloud's.
AGENT = {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}, "max_turns": 8}


def load(taskset):
    return vf.load_environment(vf.resolve_env_config({"taskset": {"id": taskset}, "agent": AGENT}))


def make_episode(taskset, tasks):
    async def episode(sampler, problem):
        environment = load(taskset)  # It keeps a client for each key until it stops serving.
        variable = f"JAXRL_API_KEY_{uuid.uuid4().hex}"  # verifiers takes a key only from the environment
        async with sampler.chat() as chat, environment.serving():
            os.environ[variable] = chat.api_key
            client = vf.EvalClientConfig(base_url=chat.base_url, api_key_var=variable)
            try:
                result = await environment.run_episode(tasks[problem.row["task"]], vf.ModelContext("policy", client))
            finally:
                del os.environ[variable]
        if not result.ok:
            errors = [*result.errors, *(error for trace in result.traces for error in trace.errors)]
            raise RuntimeError("; ".join(error.message for error in errors))
        (trace,) = result.traces
        return chat.sequences, trace.reward

    return episode


def main(taskset, *flags):
    tasks = list(itertools.islice(load(taskset).taskset, MOST_TASKS))
    config = load_config("grpo", ["--config.run_dir=runs/verifiers", "--config.rollout.max_new_tokens=1024", *flags])
    config.data.train = [{"question": f"Task {number}", "task": number} for number in range(len(tasks))]
    config.data.eval = []
    config.rollout.episode = make_episode(taskset, tasks)
    return jaxrl.train(config)


if __name__ == "__main__":
    lines = main(*sys.argv[1:])
