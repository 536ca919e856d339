"""Fixes the time that a chat template gets from `strftime_now`."""

import functools
import json
import re
import string
from datetime import datetime

_FLAGS = ("", "-", "_", "^", "0")
# transformers hands a template only plain data, so the function is written in Jinja. The line break is trimmed.
_MACRO = (
    "{% macro strftime_now(format) %}{% set printed = DIRECTIVES %}"
    "{% for stretch in format.split('%%') %}{{ '' if loop.first else '%' }}"
    "{% for piece in stretch.split('%') %}"
    "{% set size = 1 if piece[:1] in printed else 2 %}"
    "{{ piece if loop.first else printed.get(piece[:size], '%' ~ piece[:size]) ~ piece[size:] }}"
    "{% endfor %}{% endfor %}{% endmacro %}\n"
)
_LITERAL_FORMAT = re.compile(r"""strftime_now\(\s*["']([^"'\\]+)["']\s*\)""")


def prints_date(template: str) -> bool:
    return "strftime_now" in template


def date_formats(template: str) -> list[str]:
    """The formats that the template spells out."""
    return _LITERAL_FORMAT.findall(template)


@functools.lru_cache(maxsize=32)
def at_time(template: str, now: datetime) -> str:
    """A template that gives the text which `template` gives at the time `now`."""
    directives = {flag + letter: now.strftime(f"%{flag}{letter}") for flag in _FLAGS for letter in string.ascii_letters}
    return _MACRO.replace("DIRECTIVES", json.dumps(directives)) + template
