"""Finds the solution in a response's text."""

import re
import textwrap

from jaxrl.data.thinking import after_last_thinking, starts_thinking

# It matches an unclosed block too, or a response that repeats an opening fence would take quadratic time.
_BLOCK = re.compile(r"```[ \t]*+([\w+#-]*+)[^\n`]*+\n(.*?)(^[ \t]*+```|```[ \t]*+$|\Z)", re.DOTALL | re.MULTILINE)
_PYTHON = ("python", "python3", "py")
_DEFINITION = re.compile(r"^[ \t]*(?:def (?!test_)|class (?!Test))", re.MULTILINE)


def extract_code(text: str, preamble: str, *, is_program: bool) -> list[str]:
    """The sources to run in turn, or none if the response has no code.

    The solution is the last block of Python after any thinking, or else the whole text. Unless it is a program, a
    block that defines nothing but tests is taken for an example of use.
    """
    text = after_last_thinking(text)
    if starts_thinking(text):  # It never finished, so its code is a draft.
        return []
    found = [(language, code) for language, code, closing in _BLOCK.findall(text) if closing]
    blocks = [code for language, code in found if language.lower() in _PYTHON]
    blocks = blocks or [code for language, code in found if not language]
    if not is_program:
        blocks = [code for code in blocks if _DEFINITION.search(code)] or blocks
    code = blocks[-1] if blocks else text
    if not code.strip():
        return []
    if preamble and not blocks and code.lstrip("\n").startswith(("  ", "\t")):  # the body of the prompt's function
        return [f"{preamble}\n{code}"]
    return [preamble, textwrap.dedent(code)]
