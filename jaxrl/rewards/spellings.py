"""Reads the ways that data sets and spreadsheets spell a number."""

import re
from decimal import Decimal

_NUMBER = re.compile(r"[-+]?(?:\d+|[1-9]\d{0,2}(?:[,\s]\d{3})+)(?:\.\d+)?(?:[eE][-+]?\d{1,3})?")
# Full-width signs and points, to ASCII. Decimal reads the digits of any script by itself.
_FROM_FULL_WIDTH = {code + 0xFEE0: code for code in b"+-."}


def plain_number(text: str) -> str | None:
    """A number in its shortest plain digits, from such spellings as 025, 1,000, 51.0 and 1E+03. None for other text."""
    text = text.replace("\N{MINUS SIGN}", "-").translate(_FROM_FULL_WIDTH)
    if not _NUMBER.fullmatch(text):
        return None
    digits = format(Decimal(re.sub(r"[,\s]", "", text)), "f")
    return digits.rstrip("0").removesuffix(".") if "." in digits else digits
