"""The manual's pages, and the Python snippets in them.

A snippet's name is its page, and then the file that its first line names or else its heading: `docs/a.md:reward.py` or
`docs/a.md#a-heading`. A second one with the same name ends in `-2`. test_snippets.py requires one of these of each:

- It has an `assert` of its own. It is then run.
- A test, in any file, spells its name out, runs it with `run_snippet` or `write_snippet`, and asserts what it does.
- The line before it is `<!-- not run: THE REASON -->`. Its imports, names and settings are still checked.
"""

import re
import runpy
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FILES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = {str(file.relative_to(ROOT)): file.read_text() for file in FILES}
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Snippet:
    code: str
    file: str  # to save it as
    is_excused: bool  # from being run


def blocks(page, language):
    return [textwrap.dedent(code) for kind, code in FENCE.findall(PAGES[page]) if kind == language]


def anchor(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def find_snippets(pages):
    snippets = {}
    for page, text in pages.items():
        for fence in FENCE.finditer(text):
            if fence[1].lower() not in ("python", "python3", "py"):
                continue
            code = textwrap.dedent(fence[2])
            before = FENCE.sub("", text[: fence.start()])
            file = re.match(r"# (\w+\.py)\n", code)
            heading = re.findall(r"^#+ (.*)", before, re.MULTILINE)[-1]
            name = first_name = f"{page}:{file[1]}" if file else f"{page}#{anchor(heading)}"
            count = 1
            while name in snippets:
                count += 1
                name = f"{first_name}-{count}"
            is_excused = bool(re.search(r"<!-- not run: \S.* -->\n\Z", text[: fence.start()]))
            snippets[name] = Snippet(code, file[1] if file else "snippet.py", is_excused)
    return snippets


SNIPPETS = find_snippets(PAGES)


def write_snippet(name, folder):
    file = folder / SNIPPETS[name].file
    file.write_text(SNIPPETS[name].code)
    return file


def run_snippet(name, folder):
    """Runs it as a script, and returns its variables."""
    return runpy.run_path(str(write_snippet(name, folder)), run_name="__main__")
