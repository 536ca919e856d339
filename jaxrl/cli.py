"""The `jaxrl` command. Heavy imports wait until the flags are known to be good."""

import argparse
import os
import sys
import traceback
from collections.abc import Callable, Sequence

from jaxrl import api
from jaxrl.checks import check_config
from jaxrl.config import Config, RewardConfig, settings
from jaxrl.config.tpu_fleet import TRAINER_FLAGS
from jaxrl.errors import Stopped, StoppedWhenFinished, UserError
from jaxrl.flags import load_config, parse_value
from jaxrl.hosts.imports import hide_torch_from_transformers
from jaxrl.telemetry.console import log_to_stderr

# Runs a command, given its arguments and the `--config.KEY=VALUE` flags. It may return an exit code.
_Handler = Callable[[argparse.Namespace, list[str]], int | None]


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit code. A user's mistake is printed without a traceback.

    Without `argv`, the command is all that this process does.
    """
    parser = _parser()
    parser.set_defaults(owns_process=argv is None)
    arguments, overrides = parser.parse_known_args(argv)
    if overrides and "config" not in arguments:
        parser.error(f"unrecognized arguments: {' '.join(overrides)}")
    log_to_stderr()
    try:
        return arguments.run(arguments, overrides) or 0
    except Stopped as stop:
        print(stop, file=sys.stderr)
        return stop.exit_code
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("jaxrl", description="Reinforcement learning for language models in JAX.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: _Handler, summary: str, *, configured: bool = False) -> argparse.ArgumentParser:
        epilog = "--config.KEY=VALUE overrides a setting, as in --config.rollout.temperature=0.6. See docs/config.md."
        sub = commands.add_parser(
            name, help=summary, description=summary, allow_abbrev=False, epilog=epilog if configured else None
        )
        sub.set_defaults(run=run)
        if configured:
            sub.add_argument(
                "--config",
                required=True,
                metavar="RECIPE[:PRESET]",
                help="a Python file, or a shipped recipe such as `dapo`",
            )
        return sub

    command("train", _train, "Train, or resume the run in run_dir.", configured=True)

    sub = command("eval", _evaluate, "Evaluate a checkpoint in run_dir, or the untrained model.", configured=True)
    sub.add_argument("--step", type=_step, help="default: the latest; 0 is the untrained model; Atari also has `best`")
    sub.add_argument("--out", metavar="FILE", help="where the responses go; default: in run_dir")

    sub = command("export", _export, "Write a checkpoint as a folder that transformers and SGLang load.")
    sub.add_argument("run_dir")
    sub.add_argument("out")
    sub.add_argument("--step", type=int, help="default: the latest")
    sub.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    sub.add_argument("--adapter", action="store_true", help="write only LoRA's adapter, as PEFT does")

    sub = command("grade", _grade, "Score rows of `response` and `answer`, printing one JSON line for each.")
    sub.add_argument("file")
    sub.add_argument("--reward", default="math", help="a built-in reward, such as think_math, or file.py:function")
    sub.add_argument("--reward-args", default="{}", metavar="JSON", help="keyword arguments for the function")
    sub.add_argument("--timeout", type=float, default=RewardConfig().timeout, metavar="SECONDS")
    sub.add_argument("--concurrency", type=int, default=RewardConfig().concurrency, help="as reward.concurrency")
    sub.add_argument("--workers", type=int, help="as reward.workers")

    sub = command("plan", _plan, "Say whether a run fits some hardware, and on which mesh.", configured=True)
    sub.add_argument("--hardware", required=True, help="such as v6e-16, v5p-64, h100-8 or cpu")
    sub.add_argument("--json", action="store_true", help="print one JSON object")
    sub.add_argument("--quick", action="store_true", help="only estimate; do not compile")
    sub.add_argument("--fleet", default="", metavar="HARDWARE", help="TPU slices that sample, such as v6e-8 or 2xv6e-8")
    sub.add_argument("--fleet-mesh", default="", metavar="tensor=N,expert=N", help="of each slice; default: the best")

    sub = command("report", _report, "Write one self-contained page of charts and responses for one run or several.")
    sub.add_argument("run_dirs", nargs="+", metavar="RUN_DIR")
    sub.add_argument("--out", metavar="FILE", help="default: report.html, in the run's folder or, for several, here")

    sub = command("audit-memory", _audit_memory, "Say what slower polling would have missed in a memory trace.")
    sub.add_argument("file", help="a trace, or a run folder")

    sub = command(
        "install-sglang", _install_sglang, "Install SGLang and jaxrl's plugin in an environment of their own."
    )
    sub.add_argument("--cpu", action="store_true", help="for a machine without a GPU")

    sub = command("fleet", _fleet, "Start and watch SGLang servers for a trainer that runs elsewhere.", configured=True)
    sub.add_argument("--host", default="127.0.0.1", metavar="ADDRESS", help="to listen on; default: loopback")
    sub.add_argument("--port", type=int, default=0, metavar="FIRST", help="default: free ports")
    sub.add_argument("--advertise", metavar="NAME", help="this machine's name in the URLs")
    sub.add_argument("--list", metavar="FILE", help="keep the URLs in this file, for rollout.urls_file")

    sub = command("serve", _serve, "Serve a run or a model with OpenAI's chat API, or to a trainer as its fleet.")
    sub.epilog = "--config.KEY=VALUE overrides a setting, as in --config.model.dtype=bfloat16. See docs/serve.md."
    sub.add_argument("target", nargs="?", metavar="RUN_OR_MODEL", help="a run, RUN/checkpoints/STEP or a model")
    sub.add_argument("--config", metavar="RECIPE[:PRESET]", help="the config of the trainer that it is to sample for")
    sub.add_argument("--host", default="127.0.0.1", metavar="ADDRESS", help="to listen on; default: loopback")
    sub.add_argument("--port", type=int, default=8000, help="default: 8000; 0 takes a free one")
    sub.add_argument("--advertise", metavar="NAME", help="this machine's name in the URL")
    sub.add_argument("--list", metavar="FILE", help="keep the URL in this file, for rollout.urls_file")
    sub.add_argument("--context-length", type=_positive, metavar="TOKENS", help="the longest prompt and response")
    sub.add_argument("--max-requests", type=_positive, metavar="N", help="held at once, running or waiting")
    return parser


def _train(arguments: argparse.Namespace, overrides: list[str]) -> None:
    try:
        config = load_config(arguments.config, overrides)
        values = [value for _, _, value in settings(config)]
        if arguments.owns_process and isinstance(config, Config) and not _holds_user_code(values):
            hide_torch_from_transformers()
        api.train(config)
    except StoppedWhenFinished:
        pass  # With the last step saved, a stop signal has nothing left to stop.
    except SystemExit as error:
        if isinstance(error.code, str) or (error.code or 0) % 256:
            raise
        # A launcher takes status 0 to mean that the last step is saved.
        raise UserError(f"sys.exit({error.code!r}) ended the run early:\n{traceback.format_exc(limit=-1)}") from None


def _holds_user_code(value: object) -> bool:
    """Whether a setting has, at any depth, a `file.py:function` or anything else that a flag could not hold."""
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_user_code, value.values() if isinstance(value, dict) else value))
    return ".py:" in value if isinstance(value, str) else not isinstance(value, int | float | None)


def _evaluate(arguments: argparse.Namespace, overrides: list[str]) -> None:
    config = load_config(arguments.config, overrides)
    if isinstance(config, Config):
        from jaxrl.trainer import eval_command

        eval_command.evaluate(config, arguments.step, arguments.out)
    else:
        api.require_atari_extra()
        from jaxrl.control import commands

        commands.evaluate(config, arguments.step, arguments.out)


def _language_config(arguments: argparse.Namespace, overrides: list[str]) -> Config:
    config = load_config(arguments.config, overrides)
    if not isinstance(config, Config):
        raise UserError(f"This command is for language models, and {arguments.config} is an Atari config.")
    return config


def _step(text: str) -> int | str:
    if text != "best" and not text.isdecimal():
        raise argparse.ArgumentTypeError("give a step's number, or `best`")
    return text if text == "best" else int(text)


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError("give a whole number above 0")
    return int(text)


def _report(arguments: argparse.Namespace, _: list[str]) -> None:
    from jaxrl.telemetry.report import write_report

    print(write_report(arguments.run_dirs, arguments.out))


def _export(arguments: argparse.Namespace, _: list[str]) -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"  # the accelerators may be busy with the run itself
    if arguments.adapter:
        from jaxrl.trainer.export_adapter import export
    else:
        from jaxrl.trainer.export import export

    checkpoint = export(arguments.run_dir, arguments.out, arguments.step, arguments.dtype)
    print(f"Exported {checkpoint} to {arguments.out}.", file=sys.stderr)


def _grade(arguments: argparse.Namespace, _: list[str]) -> int:
    args = parse_value("--reward-args", dict[str, object], arguments.reward_args)
    reward = RewardConfig(
        name=arguments.reward,
        args=args,
        timeout=arguments.timeout,
        concurrency=arguments.concurrency,
        workers=arguments.workers,
    )
    check_config(Config(reward=reward))
    from jaxrl.rewards.grade import grade_file

    failures = grade_file(arguments.file, reward)
    return 1 if failures else 0


def _plan(arguments: argparse.Namespace, overrides: list[str]) -> int:
    config = _language_config(arguments, [*overrides, *TRAINER_FLAGS] if arguments.fleet else overrides)
    os.environ["JAX_PLATFORMS"] = "cpu"
    from jaxrl.planning.command import plan

    return plan(
        config,
        arguments.hardware,
        as_json=arguments.json,
        quick=arguments.quick,
        fleet=arguments.fleet,
        fleet_mesh=arguments.fleet_mesh,
    )


def _audit_memory(arguments: argparse.Namespace, _: list[str]) -> None:
    from jaxrl.telemetry.audit import audit_memory

    audit_memory(arguments.file)


def _install_sglang(arguments: argparse.Namespace, _: list[str]) -> None:
    from jaxrl.samplers.fleet.install import install

    install(cpu=arguments.cpu)


def _fleet(arguments: argparse.Namespace, overrides: list[str]) -> None:
    config = _language_config(arguments, overrides)
    os.environ["JAX_PLATFORMS"] = "cpu"
    from jaxrl.trainer.fleet_command import run_fleet

    run_fleet(config, arguments.host, arguments.port, arguments.advertise, arguments.list)


def _serve(arguments: argparse.Namespace, overrides: list[str]) -> None:
    from jaxrl.serving.address import Address
    from jaxrl.serving.command import serve
    from jaxrl.serving.target import find_target

    target = find_target(arguments.target, arguments.config, overrides)
    address = Address(arguments.host, arguments.port, arguments.advertise, arguments.list)
    serve(target, address, arguments.context_length, arguments.max_requests)
