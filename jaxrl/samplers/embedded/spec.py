"""The fixed sizes of an embedded sampler."""

from dataclasses import dataclass

from jaxrl.kernels.paged.types import pages_touched

BURST = 32  # most tokens decoded for a sequence before its scheduler looks again

_MOST_WIDTHS = 4
_NARROWEST = 8  # below this, a pass only reads the weights, and takes no less time


@dataclass(frozen=True)
class SamplerSpec:
    """Counts are those of one data shard: the devices that split the attention heads of the same sequences."""

    slots: int  # most sequences in one pass
    pages: int
    page_size: int  # tokens
    prefill_chunk: int  # tokens in one pass of prefill
    longest_sequence: int  # prompt and response
    vocab: int
    stop_tokens: tuple[int, ...]
    snapshots: int = 0  # of a model that keeps a state for each sequence, beside its pages; 0 for any other
    largest_top_k: int = 0
    record_routes: bool = False
    shard_weights: bool = False
    window: int = 0  # the widest of the layers that free their older pages; 0 if none do
    window_pages: int = 0  # of those layers

    @property
    def widths(self) -> list[int]:
        """The numbers of slots that decoding is compiled for, narrowest first."""
        widths = [self.slots]
        while len(widths) < _MOST_WIDTHS and widths[0] > _NARROWEST:
            widths.insert(0, 1 << ((widths[0] - 1).bit_length() - 1))
        return widths

    @property
    def most_running(self) -> int:
        """More sequences are admitted than there are slots, so that prompts prefill in full chunks, ahead of need."""
        return self.slots + -(-self.slots // 2)

    @property
    def states(self) -> int:
        """One for each running sequence, and the rest for snapshots."""
        return self.most_running + self.snapshots if self.snapshots else 0

    @property
    def columns(self) -> int:
        """Pages of the longest sequence."""
        return -(-self.longest_sequence // self.page_size)

    def window_columns(self, new_tokens: int) -> int:
        """The most window pages that a sequence needs for a pass that adds so many tokens."""
        return min(self.columns, pages_touched(self.window - 1 + new_tokens, self.page_size)) if self.window else 0

    @property
    def most_window_columns(self) -> int:
        """In any pass."""
        return self.window_columns(max(self.prefill_chunk, BURST))
