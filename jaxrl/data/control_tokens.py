"""Finds where text spells a tokenizer's control tokens, or already holds a chat template's turns."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # slow to import
    from transformers import PreTrainedTokenizerBase

_ROLE_MARKER = re.compile("<[|\uff5c].*[|\uff5c]>")  # DeepSeek's are not declared as special
# How the common templates open a conversation. A data set may have been rendered for another model than the run's.
_RENDERED_TURN = re.compile(
    r"""\s*(?:<s>|<bos>|<\|\w*(?:begin|start|end)_?of_?text\|>|\[gMASK\]<sop>)?\s*
    (?: (?:<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>|<\|turn>|<\|start\|>)(?:system|developer|user)\b
      | <\|(?:system|user|im_system|im_user)\|>(?!\ )
      | <\uff5c(?:begin\u2581of\u2581sentence|User)\uff5c>(?!\ )
      | (?:\[INST\]|\[SYSTEM_PROMPT\]).*\[/INST\]\s*\Z
    )""",
    re.VERBOSE | re.DOTALL,
)
_SHORTEST_TELLING_END = 8  # A template may end a turn as a question could, with `=` or `A:`.


def control_tokens(tokenizer: "PreTrainedTokenizerBase", also_in: str = "") -> re.Pattern[str]:
    """Matches the special tokens, and any other added token that occurs in `also_in`."""
    added = getattr(tokenizer, "added_tokens_decoder", {}).values()
    return any_of(
        token.content
        for token in added
        if len(token.content.strip()) > 1
        and (token.special or _ROLE_MARKER.fullmatch(token.content) or token.content in also_in)
    )


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `texts`."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def is_rendered(text: str, end_of_prompt: str = "") -> bool:
    """Whether a chat template has been applied to `text`. `end_of_prompt` is what the run's puts after a question."""
    if _RENDERED_TURN.match(text):
        return True
    end = end_of_prompt.strip()
    return len(end) >= _SHORTEST_TELLING_END and text.rstrip().endswith(end)
