"""Run folders for the report to read, written without training."""

import json

from jaxrl.runs import run_folder

MARKUP = "</script><!--<script><img src=x onerror=\"document.title='hit'\">{{ 7 * 7 }} &amp; \u2028 答"


def write_lines(file, records):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(run_folder.json_lines(records))


def describe(folder, settings, **more):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"jaxrl_format": run_folder.FORMAT, "settings": settings, **more}))
    return folder


def group(draw, texts, **common):
    shared = {**common, "draw": draw, "row": 10 + draw, "prompt": f"prompt {draw}", "answer": 42}
    return [
        shared | {"sample": i, "response": text, "length": 5, "reward": float(i), "correct": i > 0, "versions": [0, 0]}
        for i, text in enumerate(texts)
    ]


def language_run(folder, steps=3, **settings):
    describe(folder, {"steps": 10, "model.path": "tiny", "seed": 0} | settings)
    lines = [{"step": 0, "eval/accuracy": 0.25, "eval/aime/accuracy": 0.0, "memory/peak_mib/initializing": 90}]
    for step in range(1, steps + 1):
        line = {"step": step, "reward/mean": step / 10, "entropy": None if step == 2 else 1.5, "kl": 0.5}
        line |= {"time/step": 10, "time/sample": 6, "time/trainer_idle": 5, "time/train": 3}
        lines.append(line | {"memory/peak_mib/rollout": 200 - step, "memory/margin": "within_margin"})
        records = group(0, ["no", f"step {step}"], status="trained") + group(1, ["a", "b"], status="dropped_uniform")
        write_lines(folder / "trajectories" / f"step_{step:06d}.jsonl", records)
    write_lines(folder / "metrics.jsonl", lines)
    write_lines(folder / "evaluations/step_000000.jsonl", group(0, ["main"]) + group(0, ["hard"], set="aime"))
    return folder


def mixture_run(folder):
    """Two tasks with a curriculum. `tools` is not drawn at step 2, and its episode there has turns."""
    tasks = {"sums": {}, "tools/v1": {"weight": 3}}
    describe(folder, {"steps": 10, "model.path": "tiny", "seed": 0, "tasks": tasks})
    figures = [
        {"sums": {"eval_accuracy": 0.1}, "tools/v1": {"eval_accuracy": 0.3}},
        {"sums": {"reward": 0.2, "drawn": 1, "groups": 1}, "tools/v1": {"reward": -1, "drawn": 3, "groups": 1}},
        {"sums": {"reward": 0.4, "drawn": 4, "groups": 3}, "tools/v1": {"reward": None, "drawn": 0, "groups": 0}},
    ]
    lines = [
        {"step": step} | {f"task/{task}/{key}": value for task, own in each.items() for key, value in own.items()}
        for step, each in enumerate(figures)
    ]
    lines[2] |= {"task/sums/eval_accuracy": 0.5, "curriculum/solved": 0.25, "curriculum/failed": 0.5}
    write_lines(folder / "metrics.jsonl", [*lines, {"step": 3, "curriculum/skipped": 7}])
    calls = [
        {"id": "a", "type": "function", "function": {"name": "search", "arguments": {"query": "Ada"}}},
        {"id": "b", "type": "function", "function": {"name": MARKUP[:40], "arguments": MARKUP}},
    ]
    messages = [
        {"role": "assistant", "content": None, "reasoning_content": "Look it up.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "b", "content": MARKUP},
        {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "Room 7"}]},
        {"role": "user", "content": "Well?"},
        {"role": "assistant", "content": "7"},
    ]
    episodes = group(1, ["flat", "all turns"], status="trained", task="tools/v1")
    episodes[0] |= {"turn_rewards": [0.5, -0.5]}
    episodes[1] |= {"messages": messages, "turn_rewards": [0, 1]}
    sums = group(0, ["3"], status="trained", task="sums")
    write_lines(folder / "trajectories/step_000001.jsonl", sums + episodes)
    write_lines(folder / "trajectories/step_000002.jsonl", sums)
    return folder


def supervised_run(folder):
    describe(folder, {"steps": 2, "model.path": "tiny", "sft.enabled": True})
    line = {"examples/trained": 3, "examples/dropped": 1, "time/step": 4, "time/data": 1, "time/train": 3}
    lines = [
        {"step": 0, "eval/loss": 2.5, "eval/examples": 2},
        {"step": 1, "loss": 2.0, "epoch": 0.25} | line,
        {"step": 2, "loss": 1.0, "epoch": 0.5, "eval/loss": 1.25, "eval/examples": 2} | line,
    ]
    write_lines(folder / "metrics.jsonl", lines)

    def example(row):
        texts = {"prompt": f"question {row}", "spans": ["yes", MARKUP, "yes again"]}
        return {"row": row, "place": f"chats.jsonl, line {row + 1}", "length": 20, "trained_tokens": 6} | texts

    dropped = {"draw": 1, "row": 8, "place": "chats.jsonl, line 9", "status": "dropped_template_error", "error": "Oh"}
    write_lines(folder / "trajectories/step_000002.jsonl", [example(4) | {"draw": 0, "status": "trained"}, dropped])
    for step, losses in {0: [2, 3], 2: [0, 2.5]}.items():
        records = [example(row) | {"loss": loss} for row, loss in enumerate(losses)]
        write_lines(folder / f"evaluations/step_{step:06d}.jsonl", records)
    return folder


def atari_run(folder, game="Pong"):
    describe(folder, {"env.game": game}, kind="control")

    def evaluation(gain):
        line = {"eval/score": gain}
        for name, delay in {"fixed_2": 2, "fixed_0": 0, "uniform_2_6": 4.1}.items():
            score = gain - int(delay)
            figures = {"score": score, "score_low": score - 1, "score_high": score + 2, "delay_frames": delay}
            line |= {f"eval/{name}/{key}": value for key, value in figures.items()}
        return line | {"eval/train/score_low": gain - 3, "eval/train/score_high": gain + 3}

    lines = [{"step": 100, "score/mean": None} | evaluation(5), {"step": 200, "score/mean": 1} | evaluation(9)]
    write_lines(folder / "metrics.jsonl", [*lines, {"step": 300, "eval/train/score": 1, "eval/train/delay_frames": 4}])
    write_lines(folder / "evaluations/step_000100.jsonl", [{"condition": "train", "game": 0, "score": 5}])
    write_lines(folder / "episode_metrics.jsonl", [{"step": 150, "score": -2}, {"step": 190, "score": 4}])
    return folder
