"""`jaxrl install-sglang`: SGLang and the plugin, in an environment of their own."""

import logging
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import jaxrl_sglang
from jaxrl.errors import UserError
from jaxrl.samplers.fleet.compilers import missing_compiler
from jaxrl.user_cache import cache_folder

log = logging.getLogger("jaxrl")


def environment() -> Path:
    """The folder of the virtual environment."""
    return cache_folder() / "sglang"


def installed_kind() -> str | None:
    """`cpu` or `gpu`, once an installation has finished."""
    stamp = environment() / "kind"
    return stamp.read_text() if stamp.exists() else None


def install(*, cpu: bool) -> None:
    """Installs SGLang and the plugin. Running it again brings the plugin up to date."""
    folder = environment()
    plugin = Path(jaxrl_sglang.__file__).parent
    sglang = f"sglang=={jaxrl_sglang.SGLANG_VERSION}"
    pip = [str(folder / "bin" / "python"), "-m", "pip", "install", "--no-compile"]
    if not cpu and (missing := missing_compiler()):  # only a warning, since this may be a login node
        log.warning("%s The machines that serve will need it.", missing)
    log.info("Installing %s for a %s into %s. It is several gigabytes.", sglang, "CPU" if cpu else "GPU", folder)
    (folder / "kind").unlink(missing_ok=True)
    _run([sys.executable, "-m", "venv", str(folder)])
    if cpu:
        _run([*pip, "--requirement", str(plugin / "requirements-cpu.txt")])
        _run([*pip, "--no-deps", sglang])
    else:
        _run([*pip, sglang])
    with tempfile.TemporaryDirectory() as scratch:  # pip builds in the source folder, which may be read-only
        _run([*pip, shutil.copytree(str(plugin), f"{scratch}/plugin")])
    (folder / "kind").write_text("cpu" if cpu else "gpu")
    log.info("Installed. Train with --config.rollout.engine=sglang.")


def _run(command: list[str]) -> None:
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        raise UserError(f"`{' '.join(command)}` failed:\n" + "\n".join(result.stdout.splitlines()[-15:]))
