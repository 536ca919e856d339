"""The HTTP routes that the plugin adds to a server. They only report; the trainer decides whether it can be used."""

import json
import secrets
from functools import cache
from pathlib import Path

from fastapi import Request, Response
from huggingface_hub import snapshot_download
from sglang.srt.entrypoints.http_server import app, get_global_state, health_generate
from sglang.srt.managers.tokenizer_manager import ServerStatus
from sglang.srt.utils.auth import AuthLevel, auth_level

from jaxrl_sglang import PROTOCOL, health
from jaxrl_sglang.identity import tokenizer_digest
from jaxrl_sglang.store import token_seen

_BOOT = secrets.token_hex(8)


@app.get("/jaxrl/state")
async def state() -> dict[str, object]:
    """Whether the server is ready. Cheap enough to ask every few seconds. `boot` differs after a restart."""
    return {"protocol": PROTOCOL, "boot": _BOOT, "ready": _is_running()}


async def _health(request: Request) -> Response:
    if health.can_generate() or not _is_running():
        return await health_generate(request)
    return Response()


for _path in ("/health", "/health_generate"):
    app.add_api_route(_path, _health, include_in_schema=False)
    app.router.routes.insert(0, app.router.routes.pop())  # ahead of SGLang's own


def _is_running() -> bool:
    # Not `is_healthy`: one slow answer to anyone's /health makes that false until someone asks again.
    manager = get_global_state().tokenizer_manager
    return manager.server_status != ServerStatus.Starting and not manager.gracefully_exit


@app.post("/jaxrl/describe")
@auth_level(AuthLevel.ADMIN_OPTIONAL)
def describe(request: dict[str, str]) -> dict[str, object]:
    """The model, the settings that matter to training, and the token found in the store that is asked about."""
    return _description() | token_seen(request["store"])


@cache
def _description() -> dict[str, object]:
    manager = get_global_state().tokenizer_manager
    given = manager.server_args  # as at the start; the manager's own path moves with each update
    return {
        "model_path": given.model_path,
        "config": json.loads((_folder(given.model_path) / "config.json").read_bytes()),
        "tokenizer": tokenizer_digest(_folder(given.tokenizer_path or given.model_path)),
        "dtype": str(manager.model_config.dtype).removeprefix("torch."),
        "rope": getattr(manager.model_config.hf_text_config, "rope_parameters", None),  # with any override
        "cache_dtype": manager.config_value("kv_cache_dtype"),
        "quantization": manager.model_config.quantization,
        "longest_sequence": manager.max_req_input_len,
        "returns_routes": manager.config_value("enable_return_routed_experts"),
        "releases_memory": manager.config_value("enable_memory_saver") or manager.config_value("device") == "cpu",
    }


def _folder(path: str) -> Path:
    """A folder with the config and the tokenizer of a local or a hub model."""
    patterns = ["config.json", "tokenizer.json"]
    return Path(path if Path(path).is_dir() else snapshot_download(path, allow_patterns=patterns))
