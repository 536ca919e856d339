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

from jaxrl.config import Config
from jaxrl.errors import Stopped, UserError
from jaxrl.flags import load_config
from jaxrl.secrets import SECRETS, refuse_secrets
from tpu import gke, logs
from tpu.bundle import ROOT, Bundle, assignments, is_under, named_files, relative
from tpu.hardware import Slice
from tpu.options import parse
from tpu.pod import BUNDLE, ENVIRONMENT, WORKER, GcloudError, Pod, run
from tpu.supervisor import Supervisor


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
    if options.command == "logs":
        command = pod.tail(options.slice, options.host, options.lines, follow=not options.no_follow)
        if "all" in (options.slice, options.host) and not options.no_follow:
            if not options.dry_run:
                return logs.follow_many(pod, options.slice, options.host, options.lines)
            print(f"{shlex.join(pod.list_requests())}\n{shlex.join(pod.list_slices())}")
            print(f"# Then several of this at once, each for up to {logs.GCLOUD_BATCH} of the hosts.")
    else:
        command = pod.on_all("stop") if options.command == "stop" else pod.delete()
    print(shlex.join(command)) if options.dry_run else run(command)


def _run(pod: Pod, options: Namespace, overrides: list[str]) -> None:
    kind = Slice.of(options.hardware)
    if not kind.generation.runtime:
        raise UserError(f"{options.hardware} is offered only through GKE. Use `tpu/launch gke`.")
    if options.spot and options.reserved:
        raise UserError("Choose one of --spot and --reserved.")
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
    _warn_of_lost_work(config, options)

    tier = ["--spot"] * options.spot + ["--reserved"] * options.reserved
    create = pod.create(kind, options.slices, options.runtime or kind.generation.runtime, tier + options.create_flag)
    staged = _cache() / f"{pod.name}.{pod.zone}"
    limits = {key: getattr(options, key) for key in ("keep", "restarts", "poll", "patience")}
    supervisor = Supervisor(pod, kind, options.slices, create, staged, flags, durable, **limits)
    if options.dry_run:
        print(f"# {BUNDLE} will hold jaxrl and {bundle.files!r}. {ENVIRONMENT} will set {list(variables)!r}.")
        print("\n".join(map(shlex.join, supervisor.commands())))
        return
    with _staging(staged):
        # Written once, so that a pod after a preemption gets the same files as the first.
        bundle.write(staged / BUNDLE)
        shutil.copy(ROOT / "tpu" / "worker.sh", staged / WORKER)
        (staged / ENVIRONMENT).touch(0o600)
        (staged / ENVIRONMENT).write_text(assignments(variables))
        supervisor.run()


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
    flags = [f"--config={options.config}", *overrides, f"--config.hosts.coordinator={'' if one_host else 'auto'}"]
    refuse_secrets(sys.argv, getattr(options, "env", ()))
    requirements = options.requirements and relative("--requirements", options.requirements)
    hook = options.setup and relative("--setup", options.setup)
    files = [*named_files(options.config, config, options.on_hosts), requirements, hook]
    files += [relative("--ship", path) for path in options.ship]
    return config, flags, Bundle(sorted(set(files) - {""}), requirements, hook, getattr(options, "python", ""))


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
        raise UserError("SGLang cannot run on the TPU hosts. Name a GPU fleet in rollout.urls_file or rollout.urls.")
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
