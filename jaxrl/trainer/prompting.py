"""What a run's prompts depend on besides its settings, and how an older run may have rendered them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import islice
from typing import TYPE_CHECKING

from jaxrl.config import DataConfig
from jaxrl.data.dates import date_formats, prints_date
from jaxrl.data.prompts import PromptRenderer
from jaxrl.runs.run_folder import RunFolder

if TYPE_CHECKING:  # slow to import
    from transformers import PreTrainedTokenizerBase

_DAYS_SEARCHED = 3650
_MOST_DAYS_TRIED = 3  # Each costs a load of the data. A question, too, may hold a date.


@dataclass(frozen=True)
class Prompting:
    tokenizer: "PreTrainedTokenizerBase"
    vocab_size: int | None = None  # of the model
    now: datetime | None = None  # for a chat template that prints the date
    as_released: bool = False  # Rows are read as jaxrl's first release read them: without their tools, for one.


def earlier_promptings(prompting: Prompting, folder: RunFolder, data: DataConfig) -> Iterator[Prompting]:
    """The other ways in which the run in `folder` may have begun, the likeliest first."""
    days = days_begun(prompting, folder, data)
    dated = [replace(prompting, now=day) for day in days]
    yield from dated
    for each in dated or [prompting]:
        yield replace(each, as_released=True)


def days_begun(prompting: Prompting, folder: RunFolder, data: DataConfig) -> list[datetime]:
    """The days whose date the template may have printed, for a run that did not record its start."""
    if folder.description is None or "started" in folder.description:
        return []
    template = PromptRenderer(data, prompting.tokenizer).template_source
    if not (data.chat and prints_date(template)):
        return []
    if (formats := date_formats(template)) and (prompt := folder.first_prompt()):
        tomorrow = folder.started + timedelta(days=1)  # The run may have begun in another time zone.
        days = (tomorrow - timedelta(days=count) for count in range(_DAYS_SEARCHED))
        printed = (day for day in days if all(day.strftime(each) in prompt for each in formats))
        if found := list(islice(printed, _MOST_DAYS_TRIED)):
            return found
    # Such a run could start only on one day, and wrote this file when it had loaded its data.
    written = datetime.fromtimestamp((folder.path / "config.json").stat().mtime)
    return [written, written - timedelta(days=1)]
