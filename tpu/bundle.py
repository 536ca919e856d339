"""What goes to the hosts: this checkout in `src/`, and the user's files in `work/`, where training runs."""

import glob
import io
import os
import re
import shlex
import tarfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

from jaxrl.config import Config
from jaxrl.config.tasks import entry_of, held_out_configs, task_configs
from jaxrl.errors import UserError

ROOT = Path(__file__).resolve().parents[1]
_SOURCE = (
    *("jaxrl", "jaxrl_sglang", "configs", "pyproject.toml", "requirements.lock", "README.md", "LICENSE"),
    *("scripts/install", "tpu/worker.sh", "tpu/Dockerfile"),
)
_MAY_BE_PATHS = (
    *("model.path", "model.init_from", "critic.path", "distill.teacher", "kl.reference", "data.train", "data.eval"),
    *("data.chat_template", "reward.name", "eval.reward", "rollout.episode", "algorithm.objective"),
)
_MAY_NAME_FUNCTIONS = ("reward.args", "eval.reward_args", "rollout.episode_args")  # at any depth
_DATA_OF_A_RUN = ("config.json", "trajectories")  # all that fine-tuning reads of a run folder
_SURELY_A_FILE = re.compile(r"\.(py|jinja|jsonl?|ndjson|parquet|[ct]sv|gz)$", re.IGNORECASE)
_LEFT_OUT = re.compile(r"\.git|\.venv.*|\.env|__pycache__|\.\w+_cache")


@dataclass(frozen=True)
class Bundle:
    files: list[str]  # relative to the current folder
    requirements: str
    hook: str
    python: str

    def write(self, archive: Path) -> None:
        options = {"requirements": self.requirements, "hook": self.hook, "own_python": self.python}
        with tarfile.open(archive, "w:gz", compresslevel=1, dereference=True) as tar:
            for name in _SOURCE:
                tar.add(ROOT / name, f"src/{name}", filter=_unless_left_out)
            tar.add(".", "work", recursive=False)
            for name in self.files:
                tar.add(name, f"work/{name}", filter=_unless_left_out)
            entry, content = tarfile.TarInfo("options"), assignments(options).encode()
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))


def assignments(variables: dict[str, str]) -> str:
    return "".join(f"{name}={shlex.quote(value)}\n" for name, value in variables.items())


def is_under(path: str, folders: Sequence[str]) -> bool:
    return any(Path(os.path.normpath(path)).is_relative_to(folder) for folder in folders)


def named_files(recipe: str, config: Config, on_hosts: Sequence[str]) -> list[str]:
    """The local files that the settings name. A Python file brings its neighbours, which it may import."""
    files: set[str] = set()
    for key, value in _named(recipe, config):
        if not isinstance(value, str) or not value or "://" in value or value.startswith("hf:"):
            continue
        # The value may end in `:function`, `:preset`, `:subset` or `@split`.
        path = value if os.path.exists(value) else re.sub(r"(:[\w.-]+)?(@[^@/]+)?$", "", value, count=1)
        if is_under(path, on_hosts):
            continue
        found = [path] if os.path.exists(path) else glob.glob(os.path.expanduser(path), recursive=True)
        if not found and (_SURELY_A_FILE.search(path) or path.startswith(("/", ".", "~"))):
            raise UserError(f"{key}: there is no {path}. If the hosts will have it, say so with --on-hosts.")
        for name in found:
            if key.startswith(("data.", "eval.")) and all(Path(name, part).exists() for part in _DATA_OF_A_RUN):
                files.update(relative(key, os.path.join(name, part)) for part in _DATA_OF_A_RUN)
                continue
            files.add(relative(key, name))
            if name.endswith(".py"):
                files.update(map(str, Path(relative(key, name)).parent.glob("*.py")))
    return sorted(files)


def relative(what: str, path: str) -> str:
    if not os.path.exists(path):
        raise UserError(f"{what}: there is no {path}.")
    if os.path.isabs(path) or os.pardir in Path(path).parts:
        raise UserError(
            f"{what}: only paths below the current folder are shipped, and {path} is not one. Link it here."
        )
    return os.path.normpath(path)


def _named(recipe: str, config: Config) -> Iterator[tuple[str, object]]:
    if recipe.partition(":")[0].endswith(".py"):
        yield "--config", recipe
    for name, own in [("", config), *task_configs(config).items(), *held_out_configs(config).items()]:
        entry = entry_of(config, name)
        yield from ((entry or key, attrgetter(key)(own)) for key in _MAY_BE_PATHS)
        yield from ((entry or key, spec) for key in _MAY_NAME_FUNCTIONS for spec in _functions_in(attrgetter(key)(own)))


def _functions_in(value: object) -> Iterator[str]:
    """Yields each `file.py:function` in nested arguments, such as a tool or a part of a weighted reward."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _functions_in(item)
    elif isinstance(value, str) and re.fullmatch(r"\S+\.py:\w+", value):
        yield value


def _unless_left_out(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if _LEFT_OUT.fullmatch(os.path.basename(entry.name)) else entry
