"""`jaxrl fleet`: this machine's servers, with no trainer."""

import logging
import os
import signal
import socket
import sys
import time
from contextlib import ExitStack

from etils import epath

from jaxrl.config import Config
from jaxrl.config.tasks import most_prompt_tokens
from jaxrl.files import write_atomically
from jaxrl.models.checkpoints.reader import architecture_of
from jaxrl.rollout.limits import limits
from jaxrl.samplers.fleet.launch import Launch
from jaxrl.samplers.fleet.local import LocalServers
from jaxrl.trainer.base_model import BaseModel
from jaxrl_sglang import ADMIN_KEY_VARIABLE

log = logging.getLogger("jaxrl")


def run_fleet(config: Config, host: str, port: int, advertise: str | None, list_file: str | None) -> None:
    """Starts servers and prints their URLs. Runs until it is stopped, or until every server has been given up."""
    launch = Launch.plan(config, beside_trainer=False)
    architecture_of(config.model.path)  # It refuses a model that the trainer could not load.
    model = BaseModel(config).folder_for_servers()
    longest = limits(config, most_prompt_tokens(config), evaluating=True).sequence
    name = advertise or (socket.getfqdn() if host == "0.0.0.0" else host)
    if not host.startswith("127.") and not os.environ.get(ADMIN_KEY_VARIABLE):
        log.warning(
            "%s is not set, so anyone who can reach these servers can change their weights.", ADMIN_KEY_VARIABLE
        )
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with ExitStack() as cleanup:
        servers = cleanup.enter_context(LocalServers(launch, model, longest, None, host, port))
        file = epath.Path(list_file) if list_file else None
        if file:
            file.parent.mkdir(parents=True, exist_ok=True)
            cleanup.callback(file.unlink, missing_ok=True)
        listed = None
        while True:
            urls = "".join(f"{url}\n" for url in servers.urls(name))
            if urls != listed:
                listed = urls
                print(listed, end="", flush=True)
                if file:
                    write_atomically(file, listed.encode())
            time.sleep(1)
