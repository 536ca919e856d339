"""The launcher's commands. All that can be refused is refused before a pod is asked for."""

import fcntl
import os
import re
import shlex
import shutil
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jaxrl.config import Config
from jaxrl.config.flags import read_config
from jaxrl.config.tpu_fleet import TRAINER_FLAGS, check_fleet_mesh, read_fleet_mesh, server_flags
from jaxrl.errors import Stopped, UserError
from jaxrl.flags import load_config
from jaxrl.secrets import SECRETS, refuse_secrets
from jaxrl_sglang import ADMIN_KEY_VARIABLE
from tpu import gke, logs
from tpu.bundle import ROOT, Bundle, assignments, is_under, named_files, relative
from tpu.deletion import delete_all
from tpu.fleet import PORT, Pair, Server, list_file
from tpu.hardware import Slice
from tpu.keys import fleet_keys
from tpu.options import parse
from tpu.pod import BUNDLE, ENVIRONMENT, WORKER, GcloudError, Pod, listed, run
from tpu.status import show_status
from tpu.supervisor import Supervisor

_DELETION_POLL = 5.0  # seconds


def main() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the staged secrets are removed
    try:
        options, overrides = parse()
        if options.command == "gke":
            _gke(options, overrides)
            return 0
        if not options.dry_run and not shutil.which("gcloud"):
            raise UserError("gcloud is not on PATH. Install the Google Cloud CLI.")
        pod = Pod(options.name, options.zone, options.project, options.route)
        _run(pod, options, overrides) if options.command == "run" else _one_command(pod, options)
    except Stopped as stop:
        print(stop, file=sys.stderr)
        return stop.exit_code
    except (UserError, GcloudError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Any pod carries on, and is billed. The same command follows it again.", file=sys.stderr)
        return 130
    return 0


def _one_command(pod: Pod, options: Namespace) -> None:
    if options.command == "status":
        if options.dry_run:
            print(f"{shlex.join(pod.list_requests())}\n{shlex.join(pod.report_without_log())}")
            return print("# And the same for each slice of its fleet.")
        return show_status(pod)
    if options.command == "delete":
        if options.dry_run:
            return print(f"{shlex.join(pod.delete())}\n# And the same for each slice of its fleet.")
        return _delete(pod)
    command = pod.on_all("stop")
    if options.command == "logs":
        command = pod.tail(options.slice, options.host, options.lines, follow=not options.no_follow)
        if "all" in (options.slice, options.host) and not options.no_follow:
            if not options.dry_run:
                return logs.follow_many(pod, options.slice, options.host, options.lines)
            print(f"{shlex.join(pod.list_requests())}\n{shlex.join(pod.list_slices())}")
            print(f"# Then several of this at once, each for up to {logs.GCLOUD_BATCH} of the hosts.")
    print(shlex.join(command)) if options.dry_run else run(command)


def _delete(pod: Pod) -> None:
    requests = listed(pod.list_requests())
    fleet = pod.fleet_among(requests)
    if pod.name not in requests and not fleet:
        raise UserError(f"There is no {pod.name} in {pod.zone}.")
    delete_all([pod, *fleet], _DELETION_POLL)


def _run(pod: Pod, options: Namespace, overrides: list[str]) -> None:
    kind = _slice_for_gcloud(options.hardware, "--hardware", "--slices")
    if options.spot and options.reserved:
        raise UserError("Choose one of --spot and --reserved.")
    if options.fleet:
        overrides = [*overrides, *_flags_for_fleet(options, overrides)]
    elif options.fleet_slices or options.fleet_mesh or options.fleet_spot:
        raise UserError("--fleet-slices, --fleet-mesh and --fleet-spot need --fleet, which names the hardware.")
    one_host = kind.is_one_vm and options.slices == 1
    config, flags, bundle = _job(options, overrides, one_host)
    # Several hosts prove that a mount is shared. On one, it may be a folder of the pod's own disk.
    durable = config.run_dir.startswith("gs://") or (_is_mounted(config.run_dir, options) and not one_host)
    if options.spot and not config.run_dir.startswith("gs://"):
        raise UserError("--spot needs a gs:// run_dir, since a preempted pod loses its disks.")
    if not durable and not one_host:
        raise UserError("Several hosts need a gs:// run_dir, or one on a shared mount that --on-hosts names.")
    if missing := [name for name in options.env if name not in os.environ]:
        raise UserError(f"--env: {missing[0]} is not set here.")
    variables = {name: os.environ[name] for name in (*SECRETS, *options.env) if name in os.environ}

    tier = ["--spot"] * options.spot + ["--reserved"] * options.reserved
    staged = _cache() / f"{pod.name}.{pod.zone}"
    trainer = Supervisor(
        pod=pod,
        kind=kind,
        slices=options.slices,
        create=pod.create(kind, options.slices, options.runtime or kind.generation.runtime, tier + options.create_flag),
        staged=staged,
        flags=flags,
        durable=durable,
        **_limits(options),
    )
    servers = _servers(trainer, options, config, tier) if options.fleet else []
    supervisor = Pair(trainer, servers) if servers else trainer
    _warn_of_lost_work(config, options)
    if options.dry_run:
        names = list(variables | (fleet_keys(None) if servers else {}))
        print(f"# {BUNDLE} will hold jaxrl and {bundle.files!r}. {ENVIRONMENT} will set {names!r}.")
        print("\n".join(map(shlex.join, supervisor.commands())))
        return
    with _staging(staged):
        if servers:
            variables |= fleet_keys(staged)
            for each in (trainer, *servers):
                each.key = variables[ADMIN_KEY_VARIABLE]
        # Written once, so that a pod after a preemption gets the same files as the first.
        bundle.write(staged / BUNDLE)
        shutil.copy(ROOT / "tpu" / "worker.sh", staged / WORKER)
        (staged / ENVIRONMENT).touch(0o600)
        (staged / ENVIRONMENT).write_text(assignments(variables))
        supervisor.run()


def _slice_for_gcloud(hardware: str, flag: str, slices_flag: str) -> Slice:
    kind = Slice.of(hardware, flag, slices_flag)
    if not kind.generation.runtime:
        raise UserError(f"{hardware} is offered only through GKE. Use `tpu/launch gke`.")
    return kind


def _limits(options: Namespace) -> dict[str, Any]:
    return {key: getattr(options, key) for key in ("keep", "restarts", "poll", "patience")}


def _flags_for_fleet(options: Namespace, overrides: list[str]) -> list[str]:
    """Has the trainer sample on the servers that list themselves in its run folder."""
    config = read_config(options.config, overrides)
    if not isinstance(config, Config):
        raise UserError(f"--fleet samples from language models, and {options.config} is an Atari config.")
    if config.sft.enabled:
        raise UserError("--fleet has no use with sft.enabled, which samples nothing.")
    if not config.run_dir.startswith("gs://"):
        raise UserError("--fleet needs a gs:// run_dir, where the servers list themselves and find the weights.")
    pattern = list_file(config.run_dir, "*")
    if config.rollout.urls_file not in ("", pattern):
        raise UserError(f"--fleet lists its servers in {pattern}. Leave rollout.urls_file out, and list yours there.")
    return [*TRAINER_FLAGS, f"--config.rollout.urls_file={pattern}"]


def _servers(trainer: Supervisor, options: Namespace, config: Config, tier: list[str]) -> list[Server]:
    kind = _slice_for_gcloud(options.fleet, "--fleet", "--fleet-slices")
    mesh = read_fleet_mesh(options.fleet_mesh)
    check_fleet_mesh(mesh, kind.chips)
    if not config.rollout.max_staleness:
        print(
            "Warning: the pod and its fleet will take turns, each idle while the other works. "
            "--config.rollout.max_staleness=1 has the fleet sample ahead.",
            file=sys.stderr,
        )
    # A runtime suits one generation.
    runtime = (kind.generation == trainer.kind.generation and options.runtime) or kind.generation.runtime
    more = (["--spot"] if options.fleet_spot else tier) + options.create_flag
    # Of two flags for one setting, the later counts.
    flags = [*trainer.flags, *server_flags(mesh), _coordinator_flag(one_host=kind.is_one_vm)]
    pods = [trainer.pod.fleet_slice(number) for number in range(options.fleet_slices or 1)]
    return [
        Server(
            pod=pod,
            kind=kind,
            slices=1,
            create=pod.create(kind, 1, runtime, more),
            staged=trainer.staged,
            flags=["serve", *flags, f"--port={PORT}", f"--list={list_file(config.run_dir, pod.name)}"],
            durable=True,
            run_dir=config.run_dir,
            **_limits(options),
        )
        for pod in pods
    ]


def _gke(options: Namespace, overrides: list[str]) -> None:
    kind = Slice.of(options.hardware)
    config, flags, bundle = _job(options, overrides, gke.hosts_of(options, kind) * options.slices == 1)
    if not config.run_dir.startswith("gs://"):
        raise UserError("GKE needs a gs:// run_dir, since a container's files go with it.")
    manifest = gke.manifest(options, kind, flags)
    _warn_of_lost_work(config, options)
    if options.dry_run:
        print(manifest, end="")
        return
    context, jobset = f"{options.name}.tar.gz", f"{options.name}.jobset.yaml"
    bundle.write(Path(context))
    Path(jobset).write_text(manifest)
    print(f"docker build --platform linux/amd64 --file src/tpu/Dockerfile --tag {options.image} - <{context}")
    print(f"docker push {options.image}\nkubectl apply --filename {jobset}")


def _job(options: Namespace, overrides: list[str], one_host: bool) -> tuple[Config, list[str], Bundle]:
    config = load_config(options.config, overrides)
    if "://" in config.run_dir and not re.fullmatch(r"gs://[^/]+/.+", config.run_dir):
        raise UserError(f"run_dir must be a folder, or gs://BUCKET/FOLDER; got {config.run_dir!r}.")
    if config.hosts.coordinator not in ("", "auto"):
        raise UserError("The hosts of a pod find each other. Leave hosts.coordinator out.")
    if config.rollout.engine == "sglang":
        _check_fleet(config, options)
    flags = [f"--config={options.config}", *overrides, _coordinator_flag(one_host=one_host)]
    refuse_secrets(sys.argv, getattr(options, "env", ()))
    requirements = options.requirements and relative("--requirements", options.requirements)
    hook = options.setup and relative("--setup", options.setup)
    files = [*named_files(options.config, config, options.on_hosts), requirements, hook]
    files += [relative("--ship", path) for path in options.ship]
    return config, flags, Bundle(sorted(set(files) - {""}), requirements, hook, getattr(options, "python", ""))


def _coordinator_flag(*, one_host: bool) -> str:
    return f"--config.hosts.coordinator={'' if one_host else 'auto'}"


def _warn_of_lost_work(config: Config, options: Namespace) -> None:
    """A run that saves only by steps may never reach its next checkpoint between two preemptions."""
    checkpoint = config.checkpoint
    if options.spot and not checkpoint.every_seconds and checkpoint.every != 1:
        steps = min(filter(None, (checkpoint.every, checkpoint.keep_every, config.steps)), default=0)
        print(
            f"Warning: a Spot preemption leaves too little time to save, and would lose up to {steps} steps. "
            "--config.checkpoint.every_seconds=1800 also saves every half hour.",
            file=sys.stderr,
        )


def _check_fleet(config: Config, options: Namespace) -> None:
    rollout = config.rollout
    if config.sglang.colocate or not (rollout.urls or rollout.urls_file):
        raise UserError(
            "SGLang cannot run on the TPU hosts. Name a GPU fleet in rollout.urls_file or rollout.urls, "
            "or ask for TPU slices that sample with --fleet."
        )
    shared = {"weights.store": config.weights.store or config.run_dir, "rollout.urls_file": rollout.urls_file}
    for key, path in shared.items():
        if path and "://" not in path and not _is_mounted(path, options):
            raise UserError(f"The pod and the fleet must both reach {key}. Make it a gs:// URL.")


def _is_mounted(path: str, options: Namespace) -> bool:
    return os.path.isabs(path) and is_under(path, options.on_hosts)


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxrl" / "tpu"


@contextmanager
def _staging(folder: Path) -> Iterator[None]:
    """A private folder, and a guard against two launchers that would both restart one pod."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError("Another `tpu/launch run` is following this pod. `tpu/launch logs` can too.") from None
        try:
            yield
        finally:
            for name in (WORKER, BUNDLE, ENVIRONMENT):
                (folder / name).unlink(missing_ok=True)


if __name__ == "__main__":
    sys.exit(main())
