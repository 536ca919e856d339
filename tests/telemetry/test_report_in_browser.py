"""The report page, as a reader uses it."""

import re
from pathlib import Path

import pytest

from jaxrl.telemetry.report import write_report
from tests.telemetry.browser import chromium
from tests.telemetry.run_folders import (
    MARKUP,
    atari_run,
    describe,
    group,
    language_run,
    mixture_run,
    supervised_run,
    write_lines,
)


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as tab:
        yield tab


@pytest.fixture
def little_room(monkeypatch):
    monkeypatch.setattr("jaxrl.telemetry.report.page.PAGE_BYTES", 400_000)


def report(*folders):
    return Path(write_report([str(folder) for folder in folders], str(folders[0].parent / "page.html")))


def logging_run(folder, lines, **settings):
    write_lines(describe(folder, settings) / "metrics.jsonl", lines)
    return folder


def evaluating_run(folder, steps=(0, 5, 10), rows=range(60), question="How many apples has farmer {}?"):
    """Its responses grow longer, so that a later step has room for fewer. A problem is solved from step 10 on."""
    for step in steps:
        records = [
            {"draw": draw, "row": row, "prompt": f"Think.\n{question.format(row)}\nAnswer:", "sample": 0}
            | {"response": f"row {row} at {step}" + "." * 600 * step, "reward": 1, "correct": step >= 10}
            for draw, row in enumerate(rows)
        ]
        write_lines(folder / f"evaluations/step_{step:06d}.jsonl", records)
    return logging_run(folder, [{"step": step, "eval/accuracy": step / 100} for step in steps])


def plot(title):
    return f'.plot[aria-label="{title}"]'


def at(tab, title, step):
    """The place in a chart above a step, as its axis's labels give it."""
    place = tab.place(plot(title))
    middle = "(box => box.x + box.width / 2)(node.getBoundingClientRect())"
    zero, *_, last, _ = tab.each(f'{plot(title)} text[text-anchor="middle"]', f"[node.textContent, {middle}]")
    return place | {"x": zero[1] + (last[1] - zero[1]) * step / float(last[0].replace(",", ""))}


def tooltip(tab, title, step):
    tab.hover(at(tab, title, step))
    return tab.text(".tip")


def pieces(tab, title):
    """The number of points in each unbroken piece of a chart's one line."""
    (path,) = tab.each(f"{plot(title)} .line", "node.getAttribute('d')")
    return [piece.count("L") + 1 for piece in path.split("M")[1:]]


def responses(tab):
    return [text.rstrip(".") for text in tab.texts("article pre")]


def test_the_page_is_drawn_and_markup_stays_text(tab, tmp_path):
    name = "<img src=x onerror=alert(1)>"
    run = language_run(tmp_path / name, steps=2, **{MARKUP: MARKUP})
    records = group(0, [MARKUP, "end"], status="trained", parts={MARKUP: 1})
    records[1] |= {"sequences": [MARKUP, "end"], "finish_reason": "length"}
    write_lines(run / "trajectories/step_000002.jsonl", records + group(0, [""], status="trained"))
    write_lines(run / "eval_step_000002.jsonl", [{"draw": 0, "row": 0, "prompt": "?", "sample": 0, "error": MARKUP}])
    tab.open(
        report(run, language_run(tmp_path / "other"), atari_run(tmp_path / "atari"), mixture_run(tmp_path / "mix"))
    )

    def choose(menu, start):
        tab.choose(menu, start)
        assert tab.ask("document.images.length") == 0
        return tab.ask("[...document.querySelectorAll('article pre')].map(node => node.textContent)")

    assert tab.ask("document.querySelectorAll('.plot').length == document.querySelectorAll('script.chart').length")
    assert not any(tab.each("path", "/NaN|Infinity/.test(node.outerHTML)"))
    # Both rewards start at 0.1; one reaches 0.2 at step 2, the other 0.3 at step 3.
    longer, shorter = tab.each(f"{plot('Reward')} .line", "[node.getBBox().width, node.getBBox().height]")
    assert longer == pytest.approx([2 * size for size in shorter], 0.01)
    assert tab.texts(".interval") and tab.texts("figure .legend")[0] == name + "other"
    assert tab.texts(".differing td")[:2] == [MARKUP, MARKUP] and tab.options("run") == [name, "other", "mix"]

    assert choose("step", "2") == ["end", MARKUP, "end", MARKUP, ""]
    assert "reward 1 · correctcut off" in tab.texts("article header")[0] and MARKUP in tab.texts("article header")[0]
    assert choose("step", "1") == ["step 1", "no"]
    assert choose("group", "dropped_uniform") == ["b", "a"]
    assert choose("source", "jaxrl eval") == [MARKUP] and tab.texts("article b") == ["no reward"]
    assert choose("source", "Evaluation") == ["main"] and choose("group", "aime") == ["hard"]
    assert choose("run", "other") == ["hard"] and tab.options("source") == ["Training", "Evaluation"]
    assert not tab.texts("#task")

    assert choose("run", "mix") == ["3"] and tab.options("task") == ["All", "sums", "tools/v1"]
    assert tab.texts("#task") and len(tab.options("group")) == 2
    turns = ["Look it up.", '{"query": "Ada"}', MARKUP, MARKUP, "Room 7", "Well?", "7"]
    assert choose("task", "tools") == [*turns, "all turns", "flat"] and len(tab.options("group")) == 1
    assert tab.texts(".passage small") == [
        "Turn 1 · Reasoningreward 0",
        "Call to search",
        f"Call to {MARKUP[:40]}",
        f"Result of {MARKUP[:40]}",
        "Result of search",
        "User",
        "Turn 2reward 1",
    ]
    assert "rewards by turn: 0.5; -0.5" in tab.texts("article header")[1]
    assert choose("step", "2") == [] and "0 of this step's 0 groups of tools/v1" in tab.text("#coverage")


def test_back_and_reload_bring_back_the_menus_and_their_group(tab, tmp_path):
    elsewhere = tmp_path / "elsewhere.html"
    elsewhere.write_text("Another page")
    tab.open(report(language_run(tmp_path / "run")))
    tab.choose("step", "1")
    tab.open(elsewhere)
    tab.back()
    assert (tab.chosen("step"), responses(tab)) == (["1"], ["step 1", "no"])

    tab.click('nav a[href="#groups"]')
    tab.choose("step", "2")
    tab.back()
    assert (tab.chosen("step"), responses(tab)) == (["2"], ["step 2", "no"])

    tab.choose("source", "Evaluation")
    tab.choose("group", "aime")
    tab.click('nav a[href="#language-time"]')
    tab.reload()
    assert tab.chosen("source") == ["Evaluation"] and responses(tab) == ["hard"]


def test_every_step_of_a_large_evaluation_has_the_same_problems(tab, tmp_path, little_room):
    tab.open(report(evaluating_run(tmp_path / "run", rows=range(100))))
    held = {}
    for step in ("10", "5", "0"):
        tab.choose("step", step)
        held[step] = [option.partition(" · ")[0] for option in tab.options("group") if "prompt only" not in option]
    assert held["0"] == held["5"] == held["10"] and 10 < len(held["0"]) < 100
    assert f"holds 3 of 3 steps, and {len(held['0'])} of this step's 100 groups" in tab.text("#coverage")


def test_a_followed_problem_is_never_swapped_for_another(tab, tmp_path, little_room):
    fewer = evaluating_run(tmp_path / "fewer", steps=[0, 8], rows=range(30, 40))
    other = evaluating_run(tmp_path / "other", question="Spell the word number {}.")
    tab.open(report(evaluating_run(tmp_path / "run"), fewer, other))
    tab.choose("step", "0")
    first = tab.chosen("group")[0].partition(" · ")[0]  # followed too, though the reader never touched its menu
    tab.choose("step", "10")
    assert responses(tab) == [f"{first} at 10"]
    assert "step 0: 0 of 1 correct step 10: 1 of 1 correct" in tab.text("#shown")

    tab.choose("run", "fewer")
    assert tab.text("#shown") == "" and tab.chosen("step", "group") == ["8", f"{first} · absent"]
    assert "nothing of step 10 here" in tab.text("#notice") and f"{first}, is not in" in tab.text("#notice")
    tab.choose("run", "other")
    assert responses(tab) == [f"{first} at 10"] and "has another prompt here" in tab.text("#notice")
    tab.choose("run", "run")
    assert responses(tab) == [f"{first} at 10"] and tab.text("#notice") == ""


def test_a_tooltip_gives_no_value_of_another_step(tab, tmp_path):
    def run(name, steps, last):
        lines = [{"step": step, "grad_norm": step} for step in range(1, last + 1)]
        for step in steps:
            lines[step - 1]["eval/accuracy"] = step / 1000
        return logging_run(tmp_path / name, lines)

    tab.open(report(run("a", [100, 500, 800], 800), run("b", [104, 500], 1200)))
    title = "Accuracy on the evaluation set"
    assert tooltip(tab, title, 95) == "step 100 a 10% b not logged here"
    assert tooltip(tab, title, 110) == "step 104 a not logged here b 10.4%"
    assert tooltip(tab, title, 500) == "step 500 a 50% b 50%"
    # Long lines are thinned, each to stretches of its own.
    words = tooltip(tab, "Gradient norm", 600)
    step = int(words.split()[1])
    stretches = re.findall(r"([\d.]+) \(.*?\) mean of steps (\d+) to (\d+)", words)
    assert [int(last) - int(first) for _, first, last in stretches] == [1, 2]
    for mean, first, last in stretches:
        assert int(first) <= step <= int(last) and float(mean) == (int(first) + int(last)) / 2


def test_the_summary_says_which_steps_and_how_many_problems(tab, tmp_path):
    old = evaluating_run(tmp_path / "old", rows=range(7))  # which logged no count
    lines = [
        {"step": 0, "eval/accuracy": 0.25, "eval/problems": 1319, "eval/aime/accuracy": 0, "eval/aime/problems": 30},
        {"step": 40, "eval/accuracy": 0.5, "eval/problems": 1319},
        {"step": 47, "reward/mean": 0.5},
    ]
    live = logging_run(tmp_path / "live", lines, **{"eval.samples_per_prompt": 4})
    line = {"step": 3, "eval/accuracy": 0.4, "task/a/eval_accuracy": 0.2, "task/b/eval_accuracy": 0.6}
    line |= {"eval/a/problems": 1, "eval/b/problems": 20}
    mixture = logging_run(tmp_path / "mixture", [line], tasks={"a": {}, "b": {}})
    tab.open(report(old, live, mixture))
    words = tab.text(".summary")
    assert "0.0% → 10.0% steps 0 → 10 7 problems" in words
    assert "25.0% → 50.0% steps 0 → 40 1,319 problems 4 samples each 0.0% step 0 30 problems" in words
    assert "40.0% step 3 21 problems mean of 2 tasks, by weight" in words
    assert "20.0% step 3 1 problem " in words


def test_skipped_steps_are_marked_and_no_line_is_drawn_over_them(tab, tmp_path):
    def run(name, last, bad):
        good = {"reward/mean": 1, "grad_norm": 2, "skipped_updates": 0}
        skipped = good | {"grad_norm": float("nan"), "skipped_updates": 1}
        return logging_run(tmp_path / name, [{"step": i} | (skipped if i in bad else good) for i in range(1, last + 1)])

    tab.open(report(run("short", 20, {5, 7, 20})))
    assert pieces(tab, "Gradient norm") == [4, 1, 12] and len(tab.texts(f"{plot('Gradient norm')} .mark")) == 1
    assert "update skipped at steps 5; 7; 20" in tab.text(".summary")
    assert "no value" in tooltip(tab, "Gradient norm", 7) and "skipped at step 7" in tab.text(".tip")
    assert tooltip(tab, "Reward", 5) == "step 5 Reward 1 update skipped at step 5: the gradient was not finite"
    assert tooltip(tab, "Reward", 6) == "step 6 Reward 1"
    marks = tab.each(f"{plot('Reward')} .skipped", "(box => box.x + box.width / 2)(node.getBoundingClientRect())")
    assert marks == pytest.approx([at(tab, "Reward", step)["x"] for step in (5, 7, 20)], abs=1)

    tab.open(report(run("long", 4000, {1234})))  # One step in thousands outlasts the thinning.
    assert pieces(tab, "Gradient norm") == [123, 277] and len(tab.texts(f"{plot('Reward')} .skipped")) == 1
    assert "no value at step 1,234 update skipped at step 1,234" in tooltip(tab, "Gradient norm", 1234)


def test_no_window_is_too_narrow_for_the_results(tab, tmp_path):
    settings = {"model.path": "gs://bucket/" + "long_name" * 9, "a_" * 40: 1}
    line = {"step": 1, "reward/mean": 0.5, "time/step": 9} | {f"eval/set_{i}/accuracy": i / 10 for i in range(9)}
    wide = logging_run(tmp_path / ("wide_" * 15), [line, line | {"step": 2}], **settings)
    tab.open(report(wide, mixture_run(tmp_path / "mix"), language_run(tmp_path / "run"), atari_run(tmp_path / "atari")))
    tab.choose("task", "tools")
    for width in (1400, 700, 320):
        tab.resize(width)
        tab.settle()
        edge = tab.ask("document.documentElement.clientWidth")
        outside = f"node.getBoundingClientRect().right > {edge} && node.outerHTML.slice(0, 100)"
        assert [each for each in tab.each("body *:not(svg *)", outside) if each] == [], width
        assert "80.0% → 80.0%" in tab.text(".summary")
    labels = tab.each(".summary td", "getComputedStyle(node, '::before').content")
    assert '"Accuracy on set_8"' in labels and '"Trained on"' in labels


def test_a_finger_reads_a_chart(tab, tmp_path):
    tab.open(report(language_run(tmp_path / "run")), width=390, touch=True)
    tab.touch(at(tab, "Reward", 2))
    assert tab.text(".tip") == "step 2 Reward 0.2"
    (tip,), (chart,) = (tab.each(each, "node.getBoundingClientRect().toJSON()") for each in (".tip", plot("Reward")))
    assert tip["top"] >= 0 and tip["bottom"] <= chart["top"] + 1  # over neither the hand nor the lines
    tab.touch(*(at(tab, "Reward", step) for step in (3, 2.5, 2, 1)))
    assert tab.text(".tip") == "step 1 Reward 0.1"
    tab.touch(at(tab, "Entropy", 3))
    assert tab.text(".tip") == "step 3 Entropy 1.5"
    tab.touch(tab.place("h2#language-responses"))
    assert tab.text(".tip") == ""

    place = at(tab, "Entropy", 1)
    before = tab.ask("scrollY")
    tab.touch(*(place | {"y": place["y"] - moved} for moved in (0, 30, 60)))
    assert tab.ask("scrollY") > before and tab.text(".tip") == ""


def test_time_and_memory_give_a_phase_one_name_and_one_colour(tab, tmp_path):
    line = {"time/step": 9, "time/sample": 6, "time/trainer_idle": 5, "time/train": 3, "time/eval": 2}
    line |= {f"memory/peak_mib/{phase}": 1 for phase in ("weight_sync", "rollout", "actor_update", "validation")}
    tab.open(report(logging_run(tmp_path / "run", [line | {"step": step} for step in (1, 2, 3)])))
    time, memory = tab.each(".bars", "[...node.querySelectorAll('th')].map(cell => cell.textContent)")
    assert time == memory == ["waiting for samples", "update", "weight sync", "evaluation"]
    entries = "[...node.children].map(entry => [entry.textContent, getComputedStyle(entry.firstChild).color])"
    time, memory = tab.each(".legend:has(button)", entries)
    assert time == memory[:3]


def test_one_of_a_thing_is_singular(tab, tmp_path):
    run = logging_run(tmp_path / "run", [{"step": 1, "kl": 1, "eval/accuracy": 1}], seed=0)
    (record,) = group(0, ["x" * 8001])
    write_lines(run / "evaluations/step_000001.jsonl", [record | {"length": 1}])
    with open(run / "metrics.jsonl", "a") as file:
        file.write("damaged\n")
    tab.open(report(run))
    words = tab.text()
    assert re.findall(r"\b1 (?:other |damaged )?[a-z]+(?:s\b|\(s\))", words) == []
    for noun in ("response", "token", "character", "setting", "other metric", "step", "group", "problem"):
        assert re.search(rf"\b1 {noun}\b", words), noun


def test_a_run_is_hidden_on_the_whole_page_and_comes_back(tab, tmp_path):
    odd = mixture_run(tmp_path / "oddball")
    with open(odd / "metrics.jsonl", "a") as file:
        file.write('{"step": 900, "reward/mean": 50, "time/step": 1e6, "skipped_updates": 1}\n{"step"')
    first = language_run(tmp_path / "first")
    second = language_run(tmp_path / "second", seed=1)

    def look():
        return {
            "charts": tab.each("figure", "node.innerText"),
            "bars": tab.each(".bars i", "Math.round(node.getBoundingClientRect().width / 5)"),
            "headings": tab.texts("nav a, h2"),
            "different": tab.text(".differing"),
            "group": [tab.options("run"), tab.text("#shown")],
        }

    tab.open(report(first, second))
    without = look()
    tab.open(report(odd, first, second))
    whole = look()
    tab.click(".summary input", 0)
    assert look() == without != whole
    assert tab.text().count("oddball") == 2  # its own row, with its path
    assert tooltip(tab, "Reward", 2) == "step 2 first 0.2 second 0.2"
    tab.reload()
    assert look() == without and tab.each(".summary input", "node.checked") == [False, True, True]

    tab.click(".summary input", 1)
    tab.click(".summary input", 2)
    assert tab.texts("figure, h2") == []
    for index in range(3):
        tab.click(".summary input", index)
    assert look() == whole


def test_a_problem_is_found_by_its_text(tab, tmp_path, little_room):
    run = evaluating_run(tmp_path / "run", rows=range(100))
    records = [each | {"prompt": f"Is (1+2)*[3] {MARKUP}?"} for each in group(7, ["nine"], status="trained")]
    write_lines(run / "trajectories/step_000003.jsonl", group(0, ["a"], status="trained") + records)
    write_lines(run / "trajectories/step_000004.jsonl", group(1, ["b"], status="trained"))
    tab.open(report(run))

    tab.type("#find", "(1+2)*[3] </script>")
    assert tab.texts("#found mark") == ["(1+2)*[3] </script>"] and tab.ask("document.images.length") == 0
    tab.press("Enter")
    assert tab.chosen("source", "step") == ["Training", "3"] and responses(tab) == ["nine"]

    tab.type("#find", "THINK. how  many")
    assert "100 matches in the 103 prompts" in tab.text("#searched") and len(tab.texts("#found button")) == 50
    tab.click("#found button", 2)
    assert tab.chosen("source", "step", "group") == ["Evaluation", "10", "row 2 · 1 of 1 correct · prompt only"]

    held = tab.options("group")[0].split()[1]
    tab.type("#find", f"farmer {held}?")
    tab.click("#found button")
    assert responses(tab) == [f"row {held} at 10"]

    tab.type("#find", "farmer 2?")  # whose responses had no room
    tab.click("#found button")
    assert "Think. How many apples has farmer 2? Answer:" in tab.text("#shown")
    assert "step 10: 1 of 1" in tab.text("#shown") and "evaluations/step_000010.jsonl" in tab.text("#shown")

    tab.type("#find", "pears")
    assert tab.text("#searched").startswith("0 matches") and tab.texts("#found button") == []


def test_a_supervised_run_shows_its_losses_and_which_text_is_in_them(tab, tmp_path):
    tab.open(report(supervised_run(tmp_path / "warm")))
    assert "2.5 → 1.25 steps 0 → 2 2 examples 2 → 1 steps 1 → 2 6 up to epoch 0.5 2 dropped" in tab.text(".summary")
    assert tooltip(tab, "Loss", 2) == "step 2 training 1 held-out 1.25"
    assert "update 6 s · 75% waiting for data 2 s · 25%" in tab.text(".bars")
    assert tab.texts(".passage small") == ["In the loss", "Not in the loss", "In the loss"]
    assert tab.texts("#shown pre") == ["question 4", "yes", MARKUP, "yes again"]
    assert "line 5 · 6 of 20 tokens in the loss" in tab.text("#shown")
    assert not re.search("reward|accuracy|correct|group|response|sampl", tab.text(), re.IGNORECASE)
    tab.choose("group", "dropped_template_error")
    assert tab.text("#shown") == "chats.jsonl, line 9 Oh"
    tab.type("#find", "question 0")
    tab.press("Enter")
    assert tab.chosen("group") == ["row 0 · loss 0"] and "step 0: loss 2 step 2: loss 0" in tab.text("#shown")


def test_a_supervised_run_has_a_section_of_its_own_beside_rl(tab, tmp_path):
    tab.open(report(supervised_run(tmp_path / "warm"), language_run(tmp_path / "rl")))
    assert tab.texts("h2.kind") == ["Reinforcement learning", "Supervised fine-tuning"]
    assert tab.texts(f"#language {plot('Reward')}") and tab.texts(f"#supervised {plot('Loss')}")
    assert "warm" not in tab.text("#language") and tab.text("#groups") == "Groups and examples"
    tab.choose("run", "rl")
    assert responses(tab) == ["step 3", "no"]
    tab.click("#language .summary input")
    assert tab.options("run") == ["warm"] and tab.texts("#shown pre")[0] == "question 4"
