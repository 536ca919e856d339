"""What the plans of a trainer and of its fleet both print: sizes by phase, and a mesh."""

from jaxrl.planning.footprint import Parts
from jaxrl.telemetry.chips import GIB


def gib(size: float) -> float:
    return round(size / GIB, 2)


def in_gib(phases: dict[str, Parts]) -> dict[str, dict[str, float]]:
    """Each phase's parts that are not empty, and their total."""
    return {
        phase: {name: gib(size) for name, size in parts.items() if size} | {"total": gib(sum(parts.values()))}
        for phase, parts in phases.items()
    }


def table_lines(phases: dict[str, dict[str, float]]) -> list[str]:
    """The lines of a table with a column for each phase, a row for each part, and the total last."""
    names = sorted(dict.fromkeys(name for parts in phases.values() for name in parts), key=lambda name: name == "total")
    rows = [["GiB", *phases]]
    rows += [[name, *(f"{parts[name]:.2f}" if name in parts else "" for parts in phases.values())] for name in names]
    return [
        f"  {row[0]:16}" + "".join(cell.rjust(len(top) + 3) for cell, top in zip(row[1:], phases, strict=True))
        for row in rows
    ]


def mesh_text(mesh: dict[str, int]) -> str:
    return ", ".join(f"{axis} {size}" for axis, size in mesh.items() if size > 1 or axis == "data")
