"""Writes TensorBoard's event files.

TensorBoard encodes the events, but its own file writer is not used: that one imports TensorFlow where it is installed,
and stays broken after one failed write.
"""

import html
import io
import time
from collections.abc import Sequence

from etils import epath
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from jaxrl.telemetry.metrics import Line, Response, number
from jaxrl.telemetry.trackers.types import RESPONSE_COLUMNS

FILE_BYTES = 2**20  # then a new file starts, since a bucket takes the whole file again at each step
_PREFIX = "events.out.tfevents."
# Markdown looks for code fences at the start of each line, even inside HTML, and turns tabs into spaces.
_WHITESPACE_ENTITIES = str.maketrans({"\n": "&#10;", "\r": "&#13;", "\t": "&#9;"})


class TensorBoardTracker:
    """A `Tracker` that adds numbered event files to `folder`, on a disk or in a bucket."""

    name = "TensorBoard"

    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder
        self._first_line = True

    def start(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        # TensorBoard reads the files in order of name. Numbers keep that right whatever the clocks of two jobs say.
        suffixes = [file.name.removeprefix(_PREFIX) for file in self._folder.glob(f"{_PREFIX}*")]
        self._begin_file(1 + max((int(suffix) for suffix in suffixes if suffix.isdecimal()), default=0))

    def log(self, line: Line, responses: Sequence[Response]) -> None:
        step = int(number(line, "step"))
        if self._first_line:
            # TensorBoard then drops what earlier jobs logged from this step on, as the run's own logs have.
            self._add(Event(step=step, session_log=SessionLog(status=SessionLog.START)))
            self._first_line = False
        event = Event(step=step)
        for key, value in line.items():
            if key != "step" and isinstance(value, int | float):
                event.summary.MergeFrom(scalar_pb(key, value))
        if responses:
            rows = [[_verbatim(response.get(column)) for column in RESPONSE_COLUMNS] for response in responses]
            event.summary.MergeFrom(text_pb("responses", [list(RESPONSE_COLUMNS), *rows]))
        self._add(event)
        self._write()

    def finish(self) -> None:
        """Does nothing, since `log` writes each line out."""

    def abandon(self) -> None:
        """Does nothing, since no file stays open."""

    def _begin_file(self, file_number: int) -> None:
        self._file_number = file_number
        self._content = io.BytesIO()
        self._add(Event(file_version="brain.Event:2"))

    def _add(self, event: Event) -> None:
        event.wall_time = time.time()
        RecordWriter(self._content).write(event.SerializeToString())

    def _write(self) -> None:
        """Brings the file up to date, which also makes good any write that failed or was cut short."""
        file = self._folder / f"{_PREFIX}{self._file_number:06d}"
        content = self._content.getvalue()
        if "://" in str(file):  # objects cannot be appended to
            file.write_bytes(content)
        else:
            with open(file, "ab") as stream:
                stream.write(content[stream.tell() :])
        if len(content) >= FILE_BYTES:
            self._begin_file(self._file_number + 1)


def _verbatim(value: object) -> str:
    """Returns HTML that shows a value as it is. TensorBoard would otherwise render a model's Markdown and images."""
    text = "" if value is None else str(value)
    return f"<pre>{html.escape(text).translate(_WHITESPACE_ENTITIES)}</pre>"
