"""The JSON that a run stores about itself. See docs/formats.md."""

from typing import Any, NotRequired, TypedDict

Settings = dict[str, Any]  # by dotted key, each with the JSON type of its setting


class Description(TypedDict):
    """What a run is. The fingerprints identify a language run's model and data, wherever their files lie."""

    settings: Settings
    kind: NotRequired[str]  # "control" for Atari; a language run has none
    model_fingerprint: NotRequired[str]
    data_fingerprint: NotRequired[str]
    reference_step: NotRequired[int]  # of the checkpoint that `kl.reference` came to, if it names a run


class StoredDescription(Description):
    """The content of `config.json`."""

    jaxrl_format: int
    wandb_id: str | None
    started: NotRequired[str]  # in ISO 8601, without a time zone
    first_release: NotRequired[bool]  # That release began the run, whose held-out rows are still read in its way.


class Record(Description):
    """All that a checkpoint holds besides arrays."""

    format: int
    progress: dict[str, Any]  # the fields of the `Progress` of this kind of run
    checksums: NotRequired[dict[str, dict[str, int]]]  # by item, and then by array
    score: NotRequired[float]  # by which an Atari run keeps its best checkpoint
