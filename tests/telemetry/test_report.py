import json
import os
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest

from jaxrl.errors import UserError
from jaxrl.runs import run_folder
from jaxrl.telemetry.report import response_files, responses, write_report
from tests.launch.bucket import serving
from tests.telemetry.run_folders import atari_run, describe, group, language_run, mixture_run, write_lines


class Page(HTMLParser):
    """What a report holds, short of running its script."""

    def __init__(self, *folders):
        super().__init__()
        self.path = Path(write_report([str(folder) for folder in folders], str(folders[0].parent / "page.html")))
        self.charts, self.sampled, self.words, self.tags = {}, [], [], []
        self.feed(self.path.read_text())
        self.text = " | ".join(self.words)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        tag, attributes = self.tags[-1] if self.tags else ("", {})
        if not data.strip():
            return
        if attributes.get("class") == "chart":
            chart = json.loads(data)
            self.charts[chart["title"]] = {line["label"]: line["points"] for line in chart["lines"]}
        elif attributes.get("id") == "sampled":
            self.sampled = json.loads(data)
        elif tag not in ("script", "style"):
            self.words.append(data.strip())


def test_a_run_shows_its_metrics_and_its_time_and_memory_by_phase(tmp_path):
    page = Page(language_run(tmp_path / "run"))
    assert page.charts["Reward"] == {"Reward": [[1, 0.1], [2, 0.2], [3, 0.3]]}
    assert page.charts["Entropy"] == {"Entropy": [[1, 1.5], [3, 1.5]]}
    assert {"Accuracy on the evaluation set", "Accuracy on aime", "kl"} <= set(page.charts)
    assert "waiting for samples | 15 s · 50% | update | 9 s · 30% | weight sync | 3 s · 10% | other | 3 s" in page.text
    assert "waiting for samples | 199 MiB | start-up | 90 MiB" in page.text
    assert "3 of 10" in page.text and "leaves out" not in page.text
    assert not {"Tasks", "Curriculum"} & set(page.words)
    assert all(each.get("href", "#").startswith("#") and "src" not in each for _, each in page.tags)


def test_runs_get_distinct_names_and_the_settings_that_differ_come_first(tmp_path):
    first, second = language_run(tmp_path / "a/run"), language_run(tmp_path / "b/run", seed=7, extra=[1])
    page = Page(first, second, first)
    assert list(page.charts["Reward"]) == ["a/run", "b/run"]
    assert "Different | a/run | b/run | seed | 0 | 7 | extra | — | [1] | The same in all: | 2 settings" in page.text


def test_a_mixture_is_broken_down_by_task(tmp_path):
    page = Page(mixture_run(tmp_path / "run"))
    assert page.charts == {
        "Reward by task": {"sums": [[1, 0.2], [2, 0.4]], "tools/v1": [[1, -1]]},
        "Evaluation accuracy by task": {"sums": [[0, 0.1], [2, 0.5]], "tools/v1": [[0, 0.3]]},
        "Share of the problems drawn": {"sums": [[1, 0.25], [2, 1]], "tools/v1": [[1, 0.75], [2, 0]]},
        "Share of the groups trained on": {"sums": [[1, 0.5], [2, 1]], "tools/v1": [[1, 0.5], [2, 0]]},
        "Problems": {"always solved": [[2, 0.25]], "always failed": [[2, 0.5]]},
        "Draws skipped": {"Draws skipped": [[3, 7]]},
    }
    assert "sums | 25.0% | 62.5% | 80.0% | 0.2 → 0.4 | steps 1 → 2 | 10.0% → 50.0% | steps 0 → 2" in page.text
    assert "tools/v1 | 75.0% | 37.5% | 20.0% | -1 | step 1 | 30.0% | step 0" in page.text
    assert "sums | run | 25.0%" in Page(language_run(tmp_path / "plain"), tmp_path / "run").text


def test_a_rare_task_and_a_long_episode_fit_the_page_and_odd_messages_do_not_break_it(tmp_path, monkeypatch):
    run = describe(tmp_path / "run", {})
    turn = [{"role": "assistant", "content": "go"}, {"role": "tool", "content": "x" * 1000}]
    long = group(50, ["long"], status="trained", task="rare", messages=turn * 500, turn_rewards=list(range(500)))
    messages = [7, {}, {"role": "assistant", "content": {"a": 1}, "tool_calls": ["?", {"function": {"name": 5}}]}]
    odd = group(51, ["odd"], status="trained", task=3, messages=messages, turn_rewards=[None])
    common = [each for draw in range(50) for each in group(draw, ["y" * 5000], status="trained", task="common")]
    write_lines(run / "trajectories/step_000001.jsonl", common + long + odd)
    monkeypatch.setattr("jaxrl.telemetry.report.page.PAGE_BYTES", 60_000)
    (step,) = Page(run).sampled[0]["sources"][0]["steps"]
    assert dict(step["tasks"]) == {"common": 50, "rare": 1, "3": 1} and len(json.dumps(step["groups"])) < 66_000
    long, odd = (each["responses"][0]["passages"] for each in step["groups"][-2:])
    assert len(long) - 1 + long[len(long) // 2]["missing"] == 1000
    assert long[-2] == {"kind": "model", "title": "Turn 500", "text": ["go"], "reward": 499}
    start, missing, end = long[-1]["text"]
    assert len(start) + missing + len(end) == 1000
    assert [each["text"] for each in odd] == [[""], ['{"a": 1}'], ["?"], [""]]


def test_atari_runs_show_the_latest_score_against_latency_for_each_game(tmp_path):
    page = Page(language_run(tmp_path / "text"), atari_run(tmp_path / "a"), atari_run(tmp_path / "b", "Qbert"))
    assert page.charts["Pong: score against latency"] == {
        "a · fixed": [[0, 9, 8, 11], [2, 7, 6, 9]],
        "a · uniform_2_6": [[4.1, 5, 4, 7]],
    }
    assert page.charts["Qbert: score in evaluation"] == {"b": [[100, 5, 2, 8], [200, 9, 6, 12]]}
    assert list(page.charts["Pong: score in training"].values()) == [[[150, -2], [190, 4]]]
    assert [each["id"] for tag, each in page.tags if tag == "section"] == ["language", "control"]
    assert [run["name"] for run in page.sampled] == ["text"] and "damaged" not in page.text


def test_live_and_killed_runs(tmp_path):
    assert "No metrics have been logged yet" in Page(describe(tmp_path / "new", {})).text
    assert "Reward" not in Page(language_run(tmp_path / "step0", steps=0)).charts
    run = language_run(tmp_path / "torn")
    with open(run / "metrics.jsonl", "ab") as file:
        file.write(b'\0\0\n\n{"step": 4, "reward/mean": NaN}\r\n{"step": 5, "reward/mean": 0.')
    with open(run / "trajectories/step_000003.jsonl", "ab") as file:
        file.write('{"draw": 2, "response": "答'.encode()[:-1])
    (run / "trajectories/.step_000004.jsonl.partial").write_text("{")
    (run / "trajectories/step_000005.jsonl").symlink_to("rolled-back")
    page = Page(run)
    assert page.charts["Reward"]["Reward"][-1] == [3, 0.3]
    for note in ("metrics.jsonl is unfinished", "1 damaged line of metrics", "3: skipped 1 damaged", "5: the file was"):
        assert note in page.text
    assert [len(step["groups"]) for step in page.sampled[0]["sources"][0]["steps"]] == [2, 2, 2, 0]


def test_a_long_run_is_thinned_and_keeps_its_spikes(tmp_path):
    run = describe(tmp_path / "run", {})
    write_lines(run / "metrics.jsonl", [{"step": i, "grad_norm": 251 if i == 30 else 1} for i in range(1, 10_001)])
    page = Page(run)
    points = page.charts["Gradient norm"]["Gradient norm"]
    assert len(points) == 400 and points[:2] == [[25, 1, 1, 1], [50, 11, 1, 251]] and points[-1][0] == 10_000
    assert "the longest has 10,000" in page.text


def test_responses_keep_within_their_bounds_and_the_page_says_what_is_missing(tmp_path, monkeypatch):
    run, long = describe(tmp_path / "run", {}), "start" + "<" * 10_000 + "end"
    records = [r for draw in range(9) for r in group(draw, [long] * 4, status="trained" if draw < 8 else "rare")]
    write_lines(first := run / "trajectories/step_000001.jsonl", records)
    for step in range(2, 102):
        os.link(first, run / f"trajectories/step_{step:06d}.jsonl")
    monkeypatch.setattr(responses, "READ_BYTES", 3 * first.stat().st_size)
    monkeypatch.setattr("jaxrl.telemetry.report.page.PAGE_BYTES", 500_000)
    page = Page(run)
    steps = page.sampled[0]["sources"][0]["steps"]
    assert [step["step"] for step in steps] == [1, 51, 101] and page.path.stat().st_size < 550_000
    assert "3 of 101 steps" in page.text and "of their 27 groups" in page.text
    assert {each["label"] for each in steps[0]["groups"]} == {"trained", "rare"}
    start, missing, end = steps[0]["groups"][0]["responses"][0]["response"]
    assert long.startswith(start) and long.endswith(end) and len(start) + missing + len(end) == len(long)

    monkeypatch.setattr(response_files, "FILE_BYTES", 70_000)  # ends inside the second group
    page = Page(run)
    assert [(g["draw"], g["size"]) for g in page.sampled[0]["sources"][0]["steps"][0]["groups"]] == [(0, 4)]
    assert "only the first" in page.text


def test_the_list_of_problems_keeps_within_its_bound_and_stores_a_shared_prompt_once(tmp_path, monkeypatch):
    run = describe(tmp_path / "run", {})
    prompts = ["Be careful. " * 200 + f"{row} " * 100 + "Go." for row in range(300)]
    records = [{"draw": row, "row": row, "prompt": prompt, "correct": row == 0} for row, prompt in enumerate(prompts)]
    write_lines(run / "evaluations/step_000001.jsonl", records)
    monkeypatch.setattr("jaxrl.telemetry.report.page.PAGE_BYTES", 450_000)
    (listed,) = Page(run).sampled[0]["sources"][0]["sets"]
    whole = {int(each["row"]): listed["start"] + each["prompt"][0] + listed["end"] for each in listed["problems"]}
    assert whole == dict(enumerate(prompts))

    monkeypatch.setattr("jaxrl.telemetry.report.page.PAGE_BYTES", 90_000)
    page = Page(run)
    (listed,) = page.sampled[0]["sources"][0]["sets"]
    assert 25_000 < len(json.dumps(listed, separators=(",", ":"))) <= 30_000
    assert f"the search lack {300 - len(listed['problems'])} problems" in page.text


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "is not a jaxrl run"),
        ('{"model_type": "llama"}', "is not a jaxrl run"),
        ("[1", "is not a jaxrl run"),
        (json.dumps({"jaxrl_format": run_folder.FORMAT + 1}), "Upgrade jaxrl"),
        ('{"jaxrl_format": 1, "settings": {}, "kind": "robot"}', "'robot'"),
    ],
)
def test_a_folder_that_cannot_be_shown_is_refused_and_nothing_is_written(tmp_path, config, message):
    if config:
        (tmp_path / "config.json").write_text(config)
    with pytest.raises(UserError, match=f"{re.escape(str(tmp_path))}.*{message}"):
        write_report([str(tmp_path)], None)
    assert not (tmp_path / "report.html").exists()


def test_where_the_page_goes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    language_run(tmp_path / "a"), language_run(tmp_path / "b")
    for runs, out, expected in [
        (["a/"], None, "a/report.html"),
        (["a", "b"], None, "report.html"),
        (["a"], "new/x.html", "new/x.html"),
        (["a"], "b", "b/report.html"),
    ]:
        assert write_report(runs, out) == str(tmp_path / expected) and (tmp_path / expected).exists()
    for runs, out, message in [
        (["a"], "a/metrics.jsonl", "would overwrite"),
        (["a"], "a/config.json/x.html", "Cannot write.*--out"),
        (["a", "c"], None, "c is not there"),
        (["a/config.json"], None, "is a file"),
    ]:
        with pytest.raises(UserError, match=message):
            write_report(runs, out)


def test_a_run_in_a_bucket_gives_the_same_page_without_importing_jax(tmp_path):
    run = language_run(tmp_path / "run")
    code = """
import sys
from jaxrl.telemetry.report import write_report
print(write_report(["gs://bucket/run"], None), "jax" in sys.modules)
"""
    with serving() as bucket:
        for file in run.rglob("*.json*"):
            bucket.put(str(file.relative_to(tmp_path)), file.read_bytes())
        options = {"env": os.environ | bucket.environment(tmp_path), "cwd": Path(__file__).parents[2], "timeout": 200}
        printed = subprocess.check_output([sys.executable, "-c", code], text=True, **options)
        assert printed == "gs://bucket/run/report.html False\n"
        page = bucket.files()["run/report.html"].decode()
    assert page.replace("gs://bucket/run", str(run)) == Page(run).path.read_text()
