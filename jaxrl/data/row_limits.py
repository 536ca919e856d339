"""The largest and the deepest row that is read, so that a damaged file cannot exhaust memory or the stack."""

from jaxrl.errors import UserError

MAX_ROW_CHARS = 64_000_000
MAX_DEPTH = 100


def too_long(place: str) -> UserError:
    return UserError(f"{place}: longer than the limit of {MAX_ROW_CHARS:,} characters.")


def too_deep(place: str) -> UserError:
    return UserError(f"{place}: nested deeper than the limit of {MAX_DEPTH} levels.")


def is_too_deep(value: object, levels_left: int = MAX_DEPTH) -> bool:
    if not isinstance(value, dict | list | tuple):
        return False
    if levels_left == 0:
        return True
    children = value.values() if isinstance(value, dict) else value
    return any(is_too_deep(child, levels_left - 1) for child in children)
