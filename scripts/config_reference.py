"""Prints docs/config.md from the dataclasses:  python scripts/config_reference.py > docs/config.md"""

import json
import typing

from jaxrl.config import Config, settings

INTRODUCTION = """\
# Settings

`--config=FILE[:PRESET]` runs `get_config()` or `get_config(PRESET)` in a Python file, which returns a
`jaxrl.config.Config`. `--config=dapo` names a recipe that comes with jaxrl.
`--config.KEY=VALUE` then overrides a setting.

```python
from jaxrl.flags import load_config


def get_config():
    config = load_config("dapo")
    config.data.train, config.rollout.max_new_tokens = "train.jsonl", 512
    return config
```

On the command line, lists are separated by commas, mappings are JSON, and `none` unsets a setting that may be unset.

The defaults below are those of `Config()`, which is plain GRPO with a token-level loss. A recipe changes some of them;
a run's `config.json` has them all. `scripts/config_reference.py` writes this page.
"""


def page() -> str:
    lines, section = [INTRODUCTION.rstrip()], None
    for key, spec, default in settings(Config()):
        if section != (section := key.rpartition(".")[0]):
            lines += ["", f"## {section or 'run'}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        options = typing.get_args(spec.type) if typing.get_origin(spec.type) is typing.Literal else ()
        choices = f" One of {', '.join(f'`{option}`' for option in options)}." if options else ""
        lines.append(f"| `{key}` | `{json.dumps(default).replace('null', 'none')}` | {spec.metadata['doc']}{choices} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page())
