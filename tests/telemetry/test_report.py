import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest

from jaxrl.errors import UserError
from jaxrl.runs import run_folder
from jaxrl.telemetry.report import responses, write_report
from tests.launch.bucket import serving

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
    assert "initializing | 90 MiB | rollout | 199 MiB" in page.text
    assert "3 of 10" in page.text and "leaves out" not in page.text
    assert not {"Tasks", "Curriculum"} & set(page.words)
    assert all(each.get("href", "#").startswith("#") and "src" not in each for _, each in page.tags)


def test_runs_get_distinct_names_and_the_settings_that_differ_come_first(tmp_path):
    first, second = language_run(tmp_path / "a/run"), language_run(tmp_path / "b/run", seed=7, extra=[1])
    page = Page(first, second, first)
    assert list(page.charts["Reward"]) == ["a/run", "b/run"]
    assert "Different | a/run | b/run | seed | 0 | 7 | extra | — | [1] | 2 settings that are the same" in page.text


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
    assert "sums | 25.0% | 62.5% | 80.0% | 0.2 → 0.4 | 10.0% → 50.0% | tools/v1 | 75.0% | 37.5% | 20.0%" in page.text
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
    for note in ("metrics.jsonl is unfinished", "1 damaged line(s) of metrics", "step 3: 1 damaged", "5: the file was"):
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

    monkeypatch.setattr(responses, "FILE_BYTES", 70_000)  # ends inside the second group
    page = Page(run)
    assert [(g["draw"], g["size"]) for g in page.sampled[0]["sources"][0]["steps"][0]["groups"]] == [(0, 4)]
    assert "only the first" in page.text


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


@contextlib.contextmanager
def chromium(page, profile):
    """Yields a function that sends a command of the DevTools protocol to a tab that has loaded `page`."""
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync remote-debugging-pipe" + " no-sandbox" * (os.geteuid() == 0)
    command = ["timeout", "200", program, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={profile}"]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", "about:blank"]
    # The protocol's pipes are descriptors 3 and 4, and each message ends with a zero byte.
    shell = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >&2', "sh"]
    with subprocess.Popen([*shell, *command], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        session, events = {}, []

        def receive():
            message = json.loads(bytes(iter(lambda: process.stdout.read(1)[0], 0)))
            assert "error" not in message and message.get("method") != "Runtime.exceptionThrown", message
            events.append(message.get("method"))
            return message

        def send(method, **params):
            process.stdin.write(json.dumps({"id": 1, "method": method, "params": params, **session}).encode() + b"\0")
            process.stdin.flush()
            return next(message["result"] for message in iter(receive, None) if "id" in message)

        try:
            tab = send("Target.createTarget", url="about:blank")
            session |= send("Target.attachToTarget", **tab, flatten=True)
            send("Runtime.enable"), send("Page.enable")
            events.clear()
            send("Page.navigate", url=page.as_uri())
            while "Page.loadEventFired" not in events:
                receive()
            yield send
        finally:
            process.terminate()


def test_a_browser_draws_the_page_and_shows_markup_as_text(tmp_path):
    name = "<img src=x onerror=alert(1)>"
    run = language_run(tmp_path / name, steps=2, **{MARKUP: MARKUP})
    records = group(0, [MARKUP, "end"], status="trained", parts={MARKUP: 1})
    records[1] |= {"sequences": [MARKUP, "end"], "finish_reason": "length"}
    write_lines(run / "trajectories/step_000002.jsonl", records + group(0, [""], status="trained"))
    write_lines(run / "eval_step_000002.jsonl", [{"draw": 0, "row": 0, "prompt": "?", "sample": 0, "error": MARKUP}])
    page = Page(run, language_run(tmp_path / "other"), atari_run(tmp_path / "atari"), mixture_run(tmp_path / "mix"))
    with chromium(page.path, tmp_path / "profile") as send:

        def ask(code):
            reply = send("Runtime.evaluate", expression=code, returnByValue=True)
            assert "exceptionDetails" not in reply, reply
            return reply["result"].get("value")

        def texts(selector):
            return ask(f"[...document.querySelectorAll({selector!r})].map(node => node.textContent)")

        def choose(menu, index):
            ask(f"(menu => (menu.selectedIndex = {index}, menu.onchange()))(document.getElementById({menu!r}))")
            assert ask("document.images.length") == 0
            return texts("article pre")

        assert len(texts(".plot")) == len(texts("script.chart")) > 10
        assert not ask("[...document.querySelectorAll('path')].some(path => /NaN|Infinity/.test(path.outerHTML))")
        # Both rewards start at 0.1; one reaches 0.2 at step 2, the other 0.3 at step 3.
        size = "[0, 1].map(run => document.querySelector(`.plot .colour${run} .line`).getBBox())"
        assert ask(f"(([a, b]) => [b.width / a.width, b.height / a.height])({size})") == pytest.approx([2, 2], 0.01)
        assert texts(".interval") and texts("figure .legend")[0] == name + "other"
        assert texts(".differing td")[:2] == [MARKUP, MARKUP] and texts("#run option") == [name, "other", "mix"]

        assert choose("step", 1) == ["end", MARKUP, "end", MARKUP, ""]
        assert "reward 1 · correctcut off" in texts("article header")[0] and MARKUP in texts("article header")[0]
        assert choose("step", 0) == ["step 1", "no"]
        assert choose("group", 1) == ["b", "a"]
        assert choose("source", 2) == [MARKUP] and texts("article b") == ["no reward"]
        assert choose("source", 1) == ["main"] and choose("group", 1) == ["hard"]
        assert choose("run", 1) == ["hard"] and texts("#source option") == ["Training", "Evaluation"]
        assert not ask("document.getElementById('task').checkVisibility()")

        assert choose("run", 2) == ["3"] and texts("#task option") == ["All", "sums", "tools/v1"]
        assert ask("document.getElementById('task').checkVisibility()") and len(texts("#group option")) == 2
        turns = ["Look it up.", '{"query": "Ada"}', MARKUP, MARKUP, "Room 7", "Well?", "7"]
        assert choose("task", 2) == [*turns, "all turns", "flat"] and len(texts("#group option")) == 1
        assert texts(".passage small") == [
            "Turn 1 · Reasoningreward 0",
            "Call to search",
            f"Call to {MARKUP[:40]}",
            f"Result of {MARKUP[:40]}",
            "Result of search",
            "User",
            "Turn 2reward 1",
        ]
        assert "rewards by turn: 0.5; -0.5" in texts("article header")[1]
        assert choose("step", 1) == [] and "0 of this step's 0 groups of tools/v1" in texts("#coverage")[0]
