"""One data shard's part of each program's input, as NumPy arrays, from what its scheduler chose."""

import numpy as np

from jaxrl.kernels.paged.types import PagedBatch
from jaxrl.samplers.embedded.page_table import Copy
from jaxrl.samplers.embedded.programs import Copies, SlotSettings
from jaxrl.samplers.embedded.scheduler import Running
from jaxrl.samplers.embedded.spec import SamplerSpec


def prefill_batch(chunk: list[tuple[Running, int]], spec: SamplerSpec) -> PagedBatch:
    return _batch(chunk, spec.prefill_chunk, spec.slots, spec, decoding=False)


def decode_batch(chosen: list[Running], width: int, spec: SamplerSpec) -> PagedBatch:
    return _batch([(running, 1) for running in chosen], width, width, spec, decoding=True)


def slot_settings(chosen: list[Running], width: int, pause_at: int) -> SlotSettings:
    generations = [running.generation for running in chosen]
    samplings = [generation.request.sampling for generation in generations]

    def column(values: list[float], idle: float, dtype: type) -> np.ndarray:
        return np.array(values + [idle] * (width - len(values)), dtype)

    seeds = np.zeros((width, 2), np.uint32)
    for slot, generation in enumerate(generations):
        seeds[slot] = generation.seed
    return SlotSettings(
        remaining=column([generation.remaining for generation in generations], 0, np.int32),
        seed=seeds,
        temperature=column([sampling.temperature for sampling in samplings], 1, np.float32),
        top_k=column([sampling.top_k for sampling in samplings], 0, np.int32),
        top_p=column([sampling.top_p for sampling in samplings], 1, np.float32),
        pause_at=np.array([pause_at], np.int32),
    )


def copies(pending: list[Copy], spec: SamplerSpec) -> Copies:
    """Between two passes, each running sequence asks for at most one copy."""
    pairs = np.zeros((spec.most_running, 2, 2), np.int32)
    pairs[: len(pending)] = np.reshape(pending, (-1, 2, 2))
    return Copies(pairs, np.array([len(pending)], np.int32))


def _batch(
    spans: list[tuple[Running, int]], tokens: int, slots: int, spec: SamplerSpec, *, decoding: bool
) -> PagedBatch:
    """Lays out the next few tokens of each sequence, and pads the rest."""
    ids = np.arange(tokens, dtype=np.int32) % spec.vocab  # padding's tokens differ, so as not to crowd one expert
    positions = np.zeros(tokens, np.int32)
    slot_of = np.arange(tokens, dtype=np.int32) if decoding else np.zeros(tokens, np.int32)
    page_tables = np.zeros((slots, spec.columns), np.int32)
    window_tables = np.zeros_like(page_tables) if spec.window else None
    shared_pages = np.zeros(slots, np.int32)
    states = np.zeros(slots, np.int32)
    end = 0
    for slot, (running, count) in enumerate(spans):
        allocation = running.allocation
        span = slice(end, end + count)
        end = span.stop
        positions[span] = allocation.length + np.arange(count)
        ids[span] = running.generation.tokens[positions[span]]
        slot_of[span] = slot
        pages = allocation.pages
        page_tables[slot, : len(pages)] = pages
        if window_tables is not None:
            window_tables[slot, allocation.in_window.start : allocation.in_window.stop] = allocation.window_pages
        shared_pages[slot] = allocation.shared_pages
        states[slot] = allocation.state or 0
    live = np.arange(tokens) < end
    shared = shared_pages if decoding else None
    return PagedBatch(ids, positions, slot_of, live, page_tables, states, shared, window_tables)
