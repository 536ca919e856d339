"""`gpu/launch`: checks the settings, shares out the GPUs and hands over to `jaxrl` or `sbatch`."""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from jaxrl.config import Config
from jaxrl.errors import UserError
from jaxrl.flags import load_config
from jaxrl.samplers.fleet.install import installed_kind
from jaxrl.samplers.fleet.launch import visible_gpus
from jaxrl.secrets import refuse_secrets
from jaxrl_sglang import ADMIN_KEY_VARIABLE

_SGLANG = "--config.rollout.engine=sglang"

# The command to hand over to, and whether it starts servers.
_Plan = tuple[list[str], bool]


def main() -> int:
    options, overrides = _parser().parse_known_args()
    try:
        refuse_secrets(sys.argv)
        command, serves = options.plan(options, overrides)
        ours = serves and not load_config(options.config, [_SGLANG, *overrides]).sglang.python
        install = [options.jaxrl, "install-sglang"] if ours and installed_kind() != "gpu" else []
        if options.dry_run:
            print("\n".join(shlex.join(words) for words in (install, command) if words))
            return 0
        if command[0] == "sbatch" and not shutil.which("sbatch"):
            raise UserError("sbatch is not on PATH. Run this on a Slurm login node.")
        if not shutil.which(options.jaxrl):
            raise UserError(f"--jaxrl: {options.jaxrl} is not a program.")
        if install and (status := subprocess.run(install).returncode):
            return status
        os.execvp(command[0], command)
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("gpu/launch", description="Trains or serves on NVIDIA GPUs. See docs/gpu.md.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, plan: object, summary: str) -> argparse.ArgumentParser:
        epilog = "--config.KEY=VALUE overrides a setting, as for `jaxrl train`."
        sub = commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
        sub.set_defaults(plan=plan)
        sub.add_argument("--config", required=True, metavar="RECIPE[:PRESET]")
        sub.add_argument("--jaxrl", default=str(Path(sys.executable).with_name("jaxrl")), help="the command to run")
        sub.add_argument("--dry-run", action="store_true", help="print the commands, and do nothing")
        return sub

    command("node", _node, "Train on this node, with SGLang on half of its GPUs.")

    sub = command("fleet", _fleet, "Serve a trainer elsewhere, such as a TPU pod, from all of this node's GPUs.")
    sub.add_argument("--advertise", required=True, metavar="NAME", help="this node's address, as the trainer sees it")
    sub.add_argument("--host", default="0.0.0.0", metavar="ADDRESS", help="where to listen; default: everywhere")
    sub.add_argument("--port", type=int, default=30000, help="the first server's; default: 30000")

    sub = command("slurm", _slurm, "Submit a job that trains with one task on each GPU, and requeues itself.")
    sub.add_argument("--nodes", type=int, required=True, help="for trainer and fleet together")
    sub.add_argument("--gres", required=True, metavar="gpu[:TYPE]:COUNT", help="the GPUs of each node")
    sub.add_argument("--fleet-nodes", type=int, default=0, help="how many of the nodes run SGLang instead")
    sub.add_argument("--requeues", type=int, default=50, help="most times that the job requeues itself")
    sub.add_argument("--sbatch", action="append", default=[], metavar="FLAG", help="as in --sbatch=--time=4:00:00")
    return parser


def _node(options: argparse.Namespace, overrides: list[str]) -> _Plan:
    flags = [_SGLANG, "--config.hosts.coordinator=", *overrides]
    config, gpus = load_config(options.config, flags), _count_gpus()
    if config.rollout.engine != "sglang" or _is_attached(config):
        raise UserError("`gpu/launch node` starts its own servers. Without them, use `EXTRAS=cuda scripts/run`.")
    if gpus <= config.sglang.tensor and not config.sglang.colocate:
        raise UserError(f"A server leaves the trainer none of the {gpus} GPU(s). Set sglang.colocate to share them.")
    replicas = _replicas(config, gpus, share=1 if config.sglang.colocate else 2)
    return [options.jaxrl, "train", f"--config={options.config}", replicas, *flags], True


def _fleet(options: argparse.Namespace, overrides: list[str]) -> _Plan:
    config = load_config(options.config, [_SGLANG, *overrides])
    if not re.fullmatch(r"[\w.-]+", options.advertise):
        raise UserError(f"--advertise must be a host name or an IPv4 address; got {options.advertise!r}.")
    if not options.host.startswith("127.") and not os.environ.get(ADMIN_KEY_VARIABLE):
        raise UserError(f"Set {ADMIN_KEY_VARIABLE} here and on the trainer, or anyone could change the weights.")
    where = [f"--host={options.host}", f"--port={options.port}", f"--advertise={options.advertise}"]
    if pattern := config.rollout.urls_file:
        if pattern.count("*") != 1:
            raise UserError("rollout.urls_file needs one `*`, which each node replaces with its own name.")
        where.append(f"--list={os.path.expanduser(pattern).replace('*', f'{options.advertise}-{options.port}')}")
    flags = [f"--config={options.config}", _replicas(config, _count_gpus()), _SGLANG, *overrides]
    return [options.jaxrl, "fleet", *where, *flags], True


def _slurm(options: argparse.Namespace, overrides: list[str]) -> _Plan:
    if not (gres := re.fullmatch(r"gpu(?::[\w.-]+)?:([1-9][0-9]*)", options.gres)):
        raise UserError(f"--gres must be like gpu:8 or gpu:h100:8; got {options.gres!r}.")
    if not 0 <= options.fleet_nodes < options.nodes:
        raise UserError("--nodes must be more than --fleet-nodes, which cannot be negative.")
    colocate = load_config(options.config, [_SGLANG, *overrides]).sglang.colocate
    flags = [*[_SGLANG] * bool(colocate or options.fleet_nodes), *overrides, "--config.hosts.coordinator=auto"]
    config = load_config(options.config, flags)
    serves = config.rollout.engine == "sglang" and not _is_attached(config)
    if options.fleet_nodes and (colocate or not serves):
        raise UserError("--fleet-nodes rules out sglang.colocate, rollout.urls, rollout.urls_file and other engines.")
    if serves and not (colocate or options.fleet_nodes):
        raise UserError("SGLang needs GPUs: give --fleet-nodes, or set sglang.colocate.")
    flags = [f"--config={options.config}", *([_replicas(config, int(gres[1]))] if serves else []), *flags]
    fleet_nodes = options.nodes if serves and colocate else options.fleet_nodes
    if serves and colocate:  # a server that started late would find its GPUs taken
        replicas = load_config(options.config, flags[1:]).sglang.replicas
        flags.append(f"--config.sglang.wait_for={fleet_nodes * replicas}")
    lists = f"{os.path.expanduser(config.run_dir).rstrip('/')}/servers"
    layout = [options.jaxrl, options.gres, options.nodes - options.fleet_nodes, fleet_nodes, lists, options.requeues]
    request = [f"--nodes={options.nodes}", f"--ntasks-per-node={gres[1]}", f"--gres={options.gres}", *options.sbatch]
    return ["sbatch", *request, str(Path(__file__).with_name("job.sbatch")), *map(str, layout), *flags], serves


def _is_attached(config: Config) -> bool:
    return bool(config.rollout.urls or config.rollout.urls_file)


def _replicas(config: Config, gpus: int, share: int = 1) -> str:
    """Fills one `share`-th of the GPUs, unless the settings say how many. It goes before the user's flags."""
    sglang = config.sglang
    if sglang.replicas * sglang.tensor > gpus:
        raise UserError(f"sglang.replicas x sglang.tensor is {sglang.replicas * sglang.tensor}; a node has {gpus}.")
    replicas = sglang.replicas if sglang.replicas > 1 else max(1, gpus // share // sglang.tensor)
    return f"--config.sglang.replicas={replicas}"


def _count_gpus() -> int:
    if not (found := visible_gpus()):
        raise UserError("No GPU is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES.")
    return len(found)


if __name__ == "__main__":
    sys.exit(main())
