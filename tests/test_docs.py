"""The manual's commands, settings, links and paths, against the product. test_snippets.py has its Python."""

import importlib.util
import inspect
import json
import os
import pkgutil
import re
import shlex
import subprocess
import sys
import typing
from fnmatch import fnmatchcase

import jax
import pytest

from gpu import launcher
from jaxrl import cli, losses
from jaxrl.appo_config import AppoConfig
from jaxrl.config import Config, settings
from jaxrl.errors import UserError
from jaxrl.flags import load_config, parse_value
from tests import tiny_runs
from tests.manual import FENCE, PAGES, anchor, blocks
from tests.tiny_runs import ROOT
from tpu import options as tpu_options

pages = pytest.mark.parametrize("page", PAGES)

SETTINGS = {key: (spec.type, default) for kind in (AppoConfig, Config) for key, spec, default in settings(kind())}
PROGRAM = re.compile(r"(?:\w+=\S+ )*(?:\S*/)?(jaxrl|python -m jaxrl\.main|scripts/run|[gt]pu/launch)(?: (.*))?")
# What the manual writes for a value that is the reader's to choose.
PLACEHOLDERS = {
    r"--config=(\.\.\.|RECIPE|PRESET|FILE:PRESET)": "--config=dapo",
    r"--config\.KEY=VALUE": "--config.seed=1",
    r"(--config\.rollout\.urls)=\.\.\.": r"\1=http://server:30000",
    r"(\S+=)?(N|SECONDS)": r"\g<1>1",
    r"NAME": "name",
    r"JSON": "{}",
}


def spans(text):
    return [span.replace("\n", " ") for span in re.findall(r"`([^`]+)`", FENCE.sub("", text))]


def shell_lines(page):
    return [line for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines()]


def words_of(text):
    """Optional parts are kept, placeholders filled in, and what is for the shell left out."""
    words = shlex.split(re.sub(r"\[(--.*?|:PRESET)\]| [>&|].*", lambda found: found[1] or "", text), comments=True)
    for pattern, value in PLACEHOLDERS.items():
        words = [found.expand(value) if (found := re.fullmatch(pattern, word)) else word for word in words]
    return [word for word in words if word != "..."]


def commands(lines):
    """Each as its program and words. `scripts/run` and `python -m jaxrl.main` are `jaxrl train`."""
    for found in filter(None, map(PROGRAM.fullmatch, lines)):
        program, words = found[1], words_of(found[2] or "")
        yield (program, words) if program == "jaxrl" or "launch" in program else ("jaxrl", ["train", *words])


def command(page, start):
    return next(words for _, words in commands(shell_lines(page)) if " ".join(words).startswith(start))


def parse(program, words):
    """Takes a command as far as its checked config, if it has one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [program, *words])
        parser = {"jaxrl": cli._parser, "gpu/launch": launcher._parser}.get(program)
        arguments, overrides = parser().parse_known_args() if parser else tpu_options.parse()
    if "config" not in arguments:
        assert not overrides, words
        return None
    if arguments.config is None:  # `jaxrl serve` on a run or a model, whose settings are not known here
        for override in overrides:
            key, _, value = override.removeprefix("--config.").partition("=")
            check_setting(key, value)
        return None
    serves = program == "gpu/launch" or bool(getattr(arguments, "fleet", ""))  # These set the engine themselves.
    return load_config(arguments.config, ["--config.rollout.engine=sglang"] * serves + overrides)


def check_setting(key, value):
    assert any(fnmatchcase(known, key) or known.startswith(f"{key}.") for known in SETTINGS), f"no setting {key}"
    if value and not re.fullmatch(r"[A-Z]+|\.\.\.", value):
        kind = SETTINGS[key][0]
        parsed = parse_value(key, kind, value.strip("'"))
        assert typing.get_origin(kind) is not typing.Literal or parsed in typing.get_args(kind), f"{key}={value}"


@pytest.fixture(scope="module", autouse=True)
def folder(tmp_path_factory):
    """The current folder, with the manual's Python files, and its sample row as the data."""
    folder = tmp_path_factory.mktemp("manual")
    (folder / "configs").symlink_to(ROOT / "configs")
    for code in (code for page in PAGES for code in blocks(page, "python")):
        if named := re.match(r"# (\w+\.py)\n", code):
            (folder / named[1]).write_text(code)
    for name in ("train.jsonl", "test.jsonl"):
        (folder / name).write_text(blocks("docs/data.md", "json")[0])
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(sys, "path", sys.path.copy())
        yield folder


@pages
def test_commands_pass_the_parser_and_the_config_loader(page, capsys):
    for program, words in commands(shell_lines(page)):
        parse(program, words)
    for program, words in commands(spans(PAGES[page])):
        if any(word.startswith("--config=") for word in words):
            parse(program, words)
            continue
        # A sentence may leave out what a command requires.
        with pytest.raises(SystemExit, match="0"):
            parse(program, [*words[:1], "--help"])
        known = re.findall(r"--[\w-]+", capsys.readouterr().out)
        assert {flag for word in words for flag in re.findall(r"^--[\w-]+", word)} <= set(known), words
    for words in (words_of(span) for span in spans(PAGES[page]) if span.startswith("--config=")):
        parse("jaxrl", ["train", *words])


@pytest.mark.parametrize(
    "line",
    [
        "jaxrl trian --config=dapo",
        "jaxrl serve runs/a --config.model.dtype=float8",
        ".venv/bin/jaxrl export runs/a out [--steps N]",
        "EXTRAS=tpu scripts/run --config=configs/dapo.py:huge",
        "python -m jaxrl.main --config=dapo --config.rollout.top_p=2  # a comment",
        "gpu/launch node --config=dapo --config.sglang.replica=2",
        "~/jaxrl/tpu/launch run pod --config=dapo",
    ],
)
def test_a_wrong_command_would_be_found(line):
    ((program, words),) = commands([line])
    with pytest.raises((SystemExit, AssertionError, UserError)):
        parse(program, words)


@pages
def test_settings_exist_and_take_their_values(page):
    text, sections = PAGES[page], "|".join({key.partition(".")[0] for key in SETTINGS if "." in key})
    if page == "docs/migrating.md":  # less verl's and TRL's columns
        text = re.sub(r"^(\|[^|]*)\|[^|]*\|[^|]*", r"\1", text, flags=re.MULTILINE)
    for span in spans(text):
        found = re.fullmatch(rf"(?:--config\.)?((?:{sections})\.[\w.*]+)(?:=(.*))?", span)
        if found and not re.search(r"\.(py|csv|jsonl?|md|launch_server)$", found[1]):
            check_setting(*found.groups())
    for key in re.findall(r"--config\.([a-z][\w.]*\w)", text):
        check_setting(key, "")


def test_the_migration_tables_give_our_keys_and_defaults():
    cells = re.findall(r"^\| (`[^|]*)", PAGES["docs/migrating.md"], re.MULTILINE)
    entries = re.findall(r"`([\w.]+)=?(\w*)`(?: \((.*?)\)|(, the default))?", "".join(cells))
    assert len(entries) >= len(cells) > 0
    for key, value, default, is_default in entries:
        kind, ours = SETTINGS[key]
        if default or is_default:
            assert parse_value(key, kind, default or value) == ours, key


@pages
def test_links_lead_somewhere(page):
    def leads(path, place):
        target = (ROOT / page).parent / path if path else ROOT / page
        if not (place and target.exists()):
            return target.exists()
        headings = re.findall(r"^#+ (.*)", FENCE.sub("", target.read_text()), re.MULTILINE)
        return [anchor(heading) for heading in headings].count(place) == 1

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCE.sub("", PAGES[page]))
    assert [link for link in links if not leads(*link)] == []


@pages
def test_paths_and_python_names_exist(page):
    code = "\n".join([*spans(PAGES[page]), *shell_lines(page)])
    ours = r"(?:\.ci|benchmarks|configs|docs|examples|[gt]pu|jaxrl|jaxrl_sglang|scripts|tests)/[\w./-]*|[a-z/]+/\w+\.py"
    # That sample of a format is for the reader to make, and the other two are metrics.
    not_ours = {"tests/stored/format_2", "examples/trained", "examples/dropped"}
    paths = set(re.findall(rf"(?<![\w/.-])(?:{ours})", code)) - not_ours
    assert [path for path in sorted(paths) if not ((ROOT / path).exists() or (ROOT / "jaxrl" / path).exists())] == []
    for module in re.findall(r"python -m ((?:benchmarks|tests)[\w.]*)", code):
        assert importlib.util.find_spec(module), module
    for name in re.findall(r"(?<![\w/.-])jaxrl(?:\.\w+)+", code):
        if name.startswith("jaxrl.control"):
            pytest.importorskip("gymnasium", reason="needs the atari extra")
        pkgutil.resolve_name(name)


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if f"]({page})" not in PAGES["README.md"]] == ["README.md"]


# It builds metadata with nothing to download.
BACKEND = """
import pathlib

def prepare_metadata_for_build_wheel(folder, config_settings=None):
    (info := pathlib.Path(folder, "jaxrl-1.dist-info")).mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\\nName: jaxrl\\nVersion: 1\\nProvides-Extra: atari\\n")
    return info.name
"""


def test_pip_takes_the_git_urls(tmp_path):
    """With the pip that came with this Python, on a small repository of the same name."""
    if not importlib.util.find_spec("pip"):
        pytest.skip("this environment has no pip")
    (tmp_path / "backend.py").write_text(BACKEND)
    system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    (tmp_path / "pyproject.toml").write_text(system)
    page = "docs/install.md"
    lines = [line for line in [*shell_lines(page), *spans(PAGES[page])] if "git+" in line]
    script = [
        "git init -q && git add . && git -c user.name=a -c user.email=a@b -c commit.gpgsign=false commit -qm a",
        f'pip() {{ {shlex.quote(sys.executable)} -m pip "$@" --dry-run --no-deps --no-index --ignore-installed; }}',
        *lines,
    ]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    printed = subprocess.check_output(["bash", "-ec", "\n".join(script)], cwd=tmp_path, env=environment, text=True)
    assert printed.count("Would install jaxrl-1") == len(lines) == 2


def test_the_api_page_has_every_loss_and_true_signatures():
    def signature(function):
        whole = inspect.signature(function)
        bare = [parameter.replace(annotation=parameter.empty) for parameter in whole.parameters.values()]
        return str(whole.replace(parameters=bare, return_annotation=whole.empty))

    pytest.importorskip("gymnasium", reason="needs the atari extra")
    calls = dict(re.findall(r"`([\w.]+)(\(.*?\))`", PAGES["docs/api.md"]))
    classes = {"run": "jaxrl.trainer.training_run.TrainingRun", "group": "jaxrl.rollout.types.Group"}
    for name in [name for name in calls if name.partition(".")[0] in classes]:
        owner, _, method = name.partition(".")
        unbound = signature(pkgutil.resolve_name(f"{classes[owner]}.{method}"))
        assert calls.pop(name) == re.sub(r"self(, )?", "", unbound), name
    assert sorted(name for name in calls if "." not in name) == sorted(losses.__all__)
    for name, arguments in calls.items():
        assert arguments == signature(pkgutil.resolve_name(name) if "." in name else getattr(losses, name)), name


def test_the_sample_reward_grades_the_sample_row(folder, capsys):
    row = json.loads((folder / "train.jsonl").read_text())
    rows = [json.dumps(row | {"response": text}) for text in ("It is 23", "It is 24")]
    (folder / "responses.jsonl").write_text("\n".join(rows))
    assert cli.main([*command("docs/rewards.md", "grade"), "--reward=my_reward.py:score", "--timeout=30"]) == 0
    assert [json.loads(line)["correct"] for line in capsys.readouterr().out.splitlines()] == [True, False]


def test_the_readme_trains_reports_and_exports(folder, tiny_folder, monkeypatch, capsys):
    """To save a compile, the one run also takes the manual's own objective and episode."""
    devices = jax.devices()[:1]
    monkeypatch.setattr(jax, "devices", lambda *_: devices)
    objective = command("docs/algorithm.md", "train --config=grpo --config.run_dir=runs/squared")[3:]
    episode = command("docs/episodes.md", "train --config=grpo --config.run_dir=runs/second-look")[3:]
    small = {"model.path": tiny_folder, "steps": 1, "data.max_prompt_tokens": 32, "algorithm.overlong_buffer": 8}
    small |= {"algorithm.dynamic_sampling": False, "algorithm.mini_batches": 1}  # a random model is never right
    flags = [*objective, *episode, *(f"--config.{key}={value}" for key, value in small.items())]
    assert cli.main([*command("README.md", "train --config=dapo --config.run_dir=runs/mine"), *flags]) == 0
    step = tiny_runs.lines(folder / "runs/mine/metrics.jsonl")[1]
    assert step["reward/errors"] == step["response/episode_errors"] == 0 and step["grad_norm"] > 0
    assert "objective/moved" in step and "eval/accuracy" in step

    assert cli.main(command("README.md", "report")) == 0
    page = (folder / "runs/mine/report.html").read_text()
    assert "What is 27 - 4?" in page and "Try again." in page
    assert cli.main(command("README.md", "export")) == 0
    assert (folder / "my-model/tokenizer.json").exists() and list(folder.glob("my-model/*.safetensors"))

    (folder / "runs/dapo").symlink_to("mine")
    capsys.readouterr()
    assert cli.main(command("docs/memory.md", "audit-memory")) == 0
    assert len(capsys.readouterr().out.splitlines()) == 1 + 37
