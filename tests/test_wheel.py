import shutil
import subprocess
import zipfile

import pytest

from tests.tiny_runs import ROOT


def test_the_wheel_holds_every_file_of_the_packages_and_the_recipes(tmp_path):
    if not shutil.which("uv"):
        pytest.skip("needs uv, which scripts/test installs")
    # uv builds the wheel from the source archive, so that is checked too.
    subprocess.run(["uv", "build", "--quiet", f"--out-dir={tmp_path}", ROOT], check=True)
    wheel = zipfile.ZipFile(next(tmp_path.glob("*.whl")))
    held = {name for name in wheel.namelist() if ".dist-info/" not in name}

    places = {"jaxrl": "jaxrl", "jaxrl_sglang": "jaxrl_sglang", "configs": "jaxrl/recipes"}
    wanted = {
        f"{place}/{file.relative_to(ROOT / folder)}"
        for folder, place in places.items()
        for file in (ROOT / folder).rglob("[!.]*")
        if file.is_file() and not any(part.endswith(("__pycache__", "_cache")) for part in file.parent.parts[-2:])
    }
    assert held == wanted
    assert {
        "jaxrl/recipes/dapo.py",
        "jaxrl/models/families/deepseek_v4/chat_template.jinja",
        *(f"jaxrl/telemetry/report/{name}" for name in ("page.html", "page.css", "charts.js")),
        *(f"jaxrl_sglang/{name}" for name in ("pyproject.toml", "requirements-cpu.txt")),  # for install-sglang
    } <= held
    (entry_points,) = (name for name in wheel.namelist() if name.endswith("entry_points.txt"))
    assert b"jaxrl = jaxrl.cli:main" in wheel.read(entry_points)
