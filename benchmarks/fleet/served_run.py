"""The default recipe at staleness 2 on two `jaxrl serve` processes, of which one is killed on the way.

python benchmarks/fleet/served_run.py NEW_FOLDER [--seed 0] [--kill-after 6]
"""

import argparse
import json
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean

JAXRL = [sys.executable, "-c", "import sys, jaxrl.cli; sys.exit(jaxrl.cli.main())"]


def start(cleanup: ExitStack, log: Path, *arguments: str) -> subprocess.Popen:
    output = cleanup.enter_context(log.open("w"))
    process = cleanup.enter_context(subprocess.Popen([*JAXRL, *arguments], stdout=output, stderr=output))
    cleanup.callback(process.terminate)
    return process


def run(folder: Path, seed: int, kill_after: int) -> None:
    with ExitStack() as cleanup:
        servers = [
            start(cleanup, folder / f"{name}.log", "serve", "--config=dapo", "--port=0", f"--list={folder}/{name}.txt")
            for name in ("killed", "kept")
        ]
        settings = {
            "run_dir": folder / "run",
            "seed": seed,
            "rollout.engine": "sglang",
            "rollout.urls_file": folder / "*.txt",
            "rollout.max_staleness": 2,
            "sglang.wait_for": 2,
        }
        flags = [f"--config.{key}={value}" for key, value in settings.items()]
        trainer = start(cleanup, folder / "trainer.log", "train", "--config=dapo", *flags)
        while trainer.poll() is None and not (folder / f"run/trajectories/step_{kill_after:06d}.jsonl").exists():
            time.sleep(0.2)
        servers[0].kill()
        if trainer.wait():
            sys.exit((folder / "trainer.log").read_text()[-2000:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kill-after", type=int, default=6, metavar="STEP")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True)
    started = time.monotonic()
    run(arguments.folder.resolve(), arguments.seed, arguments.kill_after)
    first, *steps = map(json.loads, (arguments.folder / "run/metrics.jsonl").read_text().splitlines())
    summary = {
        "held out, before": first["eval/accuracy"],
        "accuracy by 4 steps": [fmean(line["reward/accuracy"] for line in steps[i : i + 4]) for i in range(0, 16, 4)],
        "held out, after": steps[-1]["eval/accuracy"],
        "servers": [line["fleet/servers"] for line in steps],
        "retries": sum(line["fleet/retries"] for line in steps),
        "interrupted": sum(line["fleet/interrupted"] for line in steps),
        "mean staleness": fmean(line["staleness/mean"] for line in steps),
        "seconds": round(time.monotonic() - started),
    }
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
