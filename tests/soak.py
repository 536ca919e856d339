"""Kills a run's trainer, servers and reward workers at random moments, and then audits what it trained on.

    python -m tests.soak FOLDER [--kills 100] [--staleness 0 2] [--servers 2] [--seed 0]

It trains a tiny model on real SGLang servers, and so needs `jaxrl install-sglang`.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from jaxrl_sglang import ADMIN_KEY_VARIABLE
from tests import tiny, tiny_runs

# A server takes the longest to come back, and a worker hardly any time.
VICTIMS = {"trainer": 30, "server": 8, "worker": 62}
PROMPTS = 4
SAMPLES = 4
REWARD = """
import time

def reward(response):
    time.sleep(0.1)  # so that a kill often meets a call
    return response.tokens[0] % 2
"""


class Soak:
    """One run, on the servers of the `jaxrl fleet` process `fleet`, which lists them in the file `listed`."""

    def __init__(self, folder, model, fleet, listed, staleness, seed=0):
        folder.mkdir(parents=True)
        tiny_runs.write_task(folder)
        (folder / "reward.py").write_text(REWARD)
        self.run_dir = folder / "run"
        self.log = folder / "trainer.log"
        self.fleet = psutil.Process(fleet.pid)
        self.staleness = staleness
        self.random = random.Random(seed)
        self.killed = Counter()
        settings = {
            "steps": 10**6,
            "data__eval": "",
            "reward__name": f"{folder}/reward.py:reward",
            "reward__retries": 0,
            "reward__concurrency": 2,  # A call that shared its worker would be run again, and not dropped.
            "rollout__engine": "sglang",
            "rollout__urls_file": listed,
            "rollout__prompts_per_step": PROMPTS,
            "rollout__samples_per_prompt": SAMPLES,
            "rollout__max_staleness": staleness,
            "rollout__oversample": 1,
            "checkpoint__every": 2,
            "optimizer__learning_rate": 1e-4,
            "sglang__patience": 900,
        }
        self.flags = tiny_runs.flags(model, folder, self.run_dir, **settings)

    def run(self, victims):
        """Kills each of `victims` in turn, lets the run train on, and stops it. Returns the audit."""
        self._start()
        try:
            self._wait_for_step()
            seconds_to_start = time.monotonic() - self.started_at
            for victim in victims:
                if victim == "trainer" and self.random.random() < 0.2:  # while it resumes
                    time.sleep(self.random.uniform(0, seconds_to_start))
                else:
                    self._wait_for_step()
                    time.sleep(self.random.uniform(0, 2))
                self._kill(victim)
            self._wait_for_step()
            self._wait_for_step()
            self.trainer.terminate()
            assert self.trainer.wait(200) == 128 + signal.SIGTERM, self.log.read_text()[-3000:]
        finally:
            self.trainer.kill()
        return {"staleness": self.staleness, "kills": dict(self.killed), **audit(self.run_dir, self.staleness)}

    def _start(self):
        command = [sys.executable, "-m", "jaxrl.main", *self.flags]
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
        with self.log.open("a") as log:
            self.trainer = subprocess.Popen(command, cwd=tiny_runs.ROOT, env=environment, stderr=log)
        self.started_at = time.monotonic()

    def _wait_for(self, condition):
        deadline = time.monotonic() + 900
        while not (result := condition()):
            assert self.trainer.poll() is None, f"The trainer ended by itself:\n{self.log.read_text()[-3000:]}"
            assert time.monotonic() < deadline, f"The run is stuck:\n{self.log.read_text()[-3000:]}"
            time.sleep(0.05)
        return result

    def _wait_for_step(self):
        since = time.time()
        self._wait_for(lambda: _was_written(self.run_dir / "trajectories", since))

    def _kill(self, victim):
        if victim == "trainer":
            assert self.trainer.poll() is None, self.log.read_text()[-3000:]
            self.trainer.kill()
            self.trainer.wait()
            self._start()
        else:
            parent = self.fleet if victim == "server" else psutil.Process(self.trainer.pid)
            name = "jaxrl_sglang.serve" if victim == "server" else "jaxrl.rewards.workers.child"
            found = self._wait_for(lambda: _children_running(parent, name, listening=victim == "server"))
            self.random.choice(found).kill()
        self.killed[victim] += 1


def _was_written(trajectories, since):
    with suppress(FileNotFoundError):  # A resume deletes the steps after its checkpoint.
        return any(file.stat().st_mtime > since for file in trajectories.glob("step_*.jsonl"))


def _children_running(parent, module, *, listening):
    found = []
    for child in parent.children():
        with suppress(psutil.NoSuchProcess):
            is_up = not listening or any(each.status == psutil.CONN_LISTEN for each in child.net_connections())
            if module in child.cmdline() and is_up:
                found.append(child)
    return found


def audit(run_dir, staleness):
    """Checks the logs against the last checkpoint. Returns the number of steps, and what became of the draws."""
    step = max(int(path.name) for path in (run_dir / "checkpoints").iterdir() if path.name.isdecimal())
    draws = json.loads((run_dir / f"checkpoints/{step}/record/metadata").read_text())["progress"]["draws"]
    records = [record for file in (run_dir / "trajectories").glob("*.jsonl") for record in tiny_runs.lines(file)]
    groups = [record for record in records if record["sample"] == 0]
    trained = [record for record in records if record["status"] == "trained"]

    settled = set(range(draws["cursor"])) - set(draws["unused"])
    assert Counter(group["draw"] for group in groups) == Counter(settled), "a draw is lost, or was used twice"
    assert len(draws["unused"]) <= (staleness + 2) * PROMPTS, "more draws wait than can have been in flight"
    assert set(Counter(record["draw"] for record in trained).values()) == {SAMPLES}
    assert all(record["step"] - 1 - record["versions"][0] <= staleness for record in trained)

    lines = tiny_runs.lines(run_dir / "metrics.jsonl")
    assert [line["step"] for line in lines] == list(range(step + 1))
    assert sum(line["groups/kept"] for line in lines[1:]) * SAMPLES == len(trained)
    assert tiny_runs.arrays(run_dir, step, "adam")["count"] == step, "an update is lost, or was made twice"
    return {"steps": step, "draws": dict(Counter(group["status"] for group in groups))}


@contextmanager
def _fleet(model, listed, servers):
    command = [sys.executable, "-c", "import sys, jaxrl.cli; sys.exit(jaxrl.cli.main())", "fleet", "--config=dapo"]
    command += [f"--config.model.path={model}", f"--config.sglang.replicas={servers}", "--config.sglang.restarts=1000"]
    with (listed.parent / "fleet.log").open("w") as log:
        process = subprocess.Popen([*command, f"--list={listed}"], cwd=tiny_runs.ROOT, stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder, for the runs and their logs")
    parser.add_argument("--kills", type=int, default=100, help="at each staleness")
    parser.add_argument("--staleness", type=int, nargs="+", default=[0, 2])
    parser.add_argument("--servers", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    os.environ.setdefault(ADMIN_KEY_VARIABLE, os.urandom(16).hex())
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    folder = arguments.folder.resolve()
    folder.mkdir(parents=True)
    model = tiny.write_model(folder / "model", "qwen3", architectures=["Qwen3ForCausalLM"])
    choices = random.Random(arguments.seed)
    listed = folder / "servers.txt"
    with _fleet(model, listed, arguments.servers) as fleet:
        for staleness in arguments.staleness:
            soak = Soak(folder / f"staleness_{staleness}", model, fleet, listed, staleness, arguments.seed)
            victims = choices.choices(list(VICTIMS), list(VICTIMS.values()), k=arguments.kills)
            print(json.dumps(soak.run(victims)), flush=True)


if __name__ == "__main__":
    main()
