"""The HTTP routes that the plugin adds to a server. They only report; the trainer decides whether it can be used."""

import json
import secrets
from functools import cache
from pathlib import Path

from huggingface_hub import snapshot_download
from sglang.srt.entrypoints.http_server import app, get_global_state
from sglang.srt.utils.auth import AuthLevel, auth_level

from jaxrl_sglang import PROTOCOL
from jaxrl_sglang.identity import tokenizer_digest
from jaxrl_sglang.store import Store

_BOOT = secrets.token_hex(8)


@app.get("/jaxrl/state")
async def state() -> dict[str, object]:
    """Whether the server is ready. Cheap enough to ask every few seconds. `boot` differs after a restart."""
    return {"protocol": PROTOCOL, "boot": _BOOT, "ready": get_global_state().tokenizer_manager.is_healthy()}


@app.post("/jaxrl/describe")
@auth_level(AuthLevel.ADMIN_OPTIONAL)
def describe(request: dict[str, str]) -> dict[str, object]:
    """The model, the settings that matter to training, and the token found in the store that is asked about."""
    try:
        found = {"store_token": (Store(request["store"]).read_json("store.json") or {}).get("token")}
    except Exception as error:
        found = {"store_token": None, "store_error": str(error).partition(" [source locations")[0]}
    return _description() | found


@cache
def _description() -> dict[str, object]:
    manager = get_global_state().tokenizer_manager
    given = manager.server_args  # as at the start; the manager's own path moves with each update
    return {
        "model_path": given.model_path,
        "config": json.loads((_folder(given.model_path) / "config.json").read_bytes()),
        "tokenizer": tokenizer_digest(_folder(given.tokenizer_path or given.model_path)),
        "dtype": str(manager.model_config.dtype).removeprefix("torch."),
        "quantization": manager.model_config.quantization,
        "longest_sequence": manager.max_req_input_len,
        "returns_routes": manager.config_value("enable_return_routed_experts"),
        "releases_memory": manager.config_value("enable_memory_saver") or manager.config_value("device") == "cpu",
    }


def _folder(path: str) -> Path:
    """A folder with the config and the tokenizer of a local or a hub model."""
    patterns = ["config.json", "tokenizer.json"]
    return Path(path if Path(path).is_dir() else snapshot_download(path, allow_patterns=patterns))
