"""`tpu/launch status`: one line for a pod, and one for each slice of its fleet."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jaxrl.errors import UserError
from tpu.pod import GcloudError, Pod, Report, listed, output


def show_status(pod: Pod) -> None:
    requests = listed(pod.list_requests())
    pods = [each for each in (pod, *pod.fleet_among(requests)) if each.name in requests]
    if not pods:
        raise UserError(f"There is no {pod.name} in {pod.zone}.")
    with ThreadPoolExecutor(len(pods)) as threads:
        rows = list(threads.map(lambda each: _row(each, requests[each.name]), pods))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _row(pod: Pod, request: dict[str, Any]) -> list[str]:
    slices = request["tpu"]["nodeSpec"]
    state = request["state"]["state"]
    hardware = f"{len(slices)} x {slices[0]['node'].get('acceleratorType')}"
    return [pod.name, hardware, state, _process(pod) if state == "ACTIVE" else ""]


def _process(pod: Pod) -> str:
    """What the trainer or the server is doing on host 0."""
    try:
        report = Report.of(output(pod.report_without_log()))
    except GcloudError:
        return "unreachable"
    if not report.attempt:
        return "not started"
    return f"exited with {report.state}" if report.state.isdecimal() else report.state
