"""Serve a model over OpenAI's and Anthropic's APIs."""

import argparse
import functools
import json
import logging
import os
import warnings
from pathlib import Path
from typing import Any

from autodeploy.base.errors import AutodeployWarning
from autodeploy.base.flag_values import flag_of
from autodeploy.base.log import logger
from autodeploy.cli import flags, options, server_flags
from autodeploy.compat.options import engine_config
from autodeploy.serve.config import ServerConfig

_TLS_OPTIONS = {
    "ssl_certfile": "FILE",
    "ssl_keyfile": "FILE",
    "ssl_keyfile_password": "PASSWORD",
    "ssl_ca_certs": "FILE",
    "ssl_cert_reqs": "N",
    "ssl_ciphers": "LIST",
}
_HOST, _PORT = "127.0.0.1", 8000
_LOG_LEVELS = "debug", "info", "warning", "error", "critical"


def _integer_up_to(high: int) -> Any:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) > high:
            raise argparse.ArgumentTypeError(f"must be an integer from 0 to {high}; got {text!r}")
        return int(text)

    return parse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default=_HOST, help="(default: %(default)s)")
    parser.add_argument(
        "--port", type=_integer_up_to(65535), default=_PORT, help="0 takes a free one (default: %(default)s)"
    )
    parser.add_argument("--uds", type=Path, metavar="PATH", help="listen on this Unix socket, and on no port")
    parser.add_argument("--root-path", metavar="PATH", help="the prefix under which a proxy shows the server")
    parser.add_argument("--api-key", metavar="KEY", help="what /v1 requires (default: $AUTODEPLOY_API_KEY, or none)")
    parser.add_argument(
        "--trainer-dir",
        metavar="DIR",
        help="open the routes that load adapters and weights from under this folder, pause and sleep. Needs a key",
    )
    parser.add_argument("--allowed-origins", nargs="+", metavar="ORIGIN", help="the sites whose pages may call, or '*'")
    parser.add_argument(
        "--log-level", type=str.lower, choices=_LOG_LEVELS, default="info", help="(default: %(default)s)"
    )
    for name, text in _TLS_OPTIONS.items():
        kind = _integer_up_to(2) if name == "ssl_cert_reqs" else str
        parser.add_argument(flag_of(name), type=kind, metavar=text, help="for TLS, as in uvicorn")
    parser.add_argument(
        "--drain-seconds",
        type=_integer_up_to(86400),
        default=60,
        metavar="N",
        help="after SIGTERM (default: %(default)s)",
    )
    server_flags.add_answer_options(parser)
    server_flags.add_limit(parser, "max_queue", "sequences that may queue behind a full batch")
    flags.add_replica_options(parser)


def _origins(given: list[str] | None) -> Any:
    """vLLM takes them as one JSON list."""
    if given is None or not given[0].startswith("["):
        return given
    try:
        return json.loads(" ".join(given))
    except ValueError as error:
        raise ValueError(f"--allowed-origins is not a valid JSON list: {error}") from None


def _asks_for_a_pool(drafting: dict[str, Any]) -> bool:
    """An engine has a pool of suffix drafts by default, and the server uses it only if that is spelled out."""
    suffixes = drafting.get("suffix_drafts", drafting)
    return isinstance(suffixes, dict) and bool(suffixes.get("is_public_pool"))


def _server_options(args: argparse.Namespace) -> dict[str, Any]:
    settings = server_flags.answer_options(args)
    settings["max_queue"] = args.max_queue
    settings["root_path"] = args.root_path or None
    settings["api_key"] = os.environ.get("AUTODEPLOY_API_KEY") if args.api_key is None else args.api_key
    settings["trainer_dir"] = args.trainer_dir
    settings["allowed_origins"] = _origins(args.allowed_origins)
    settings["pool_per_credential"] = _asks_for_a_pool(args.speculative_config or {})
    ServerConfig(**settings)
    return settings


def run(args: argparse.Namespace) -> int:
    from autodeploy.serve import gate, process  # The other commands start sooner without FastAPI.
    from autodeploy.serve.remote.launch import serve_in_two_processes

    logger.setLevel(logging.getLevelNamesMapping()[args.log_level.upper()])
    settings = _server_options(args)
    tls = {name: value for name in _TLS_OPTIONS if (value := getattr(args, name)) is not None}
    process.check_tls(tls)
    given = options.llm_options(args, has_replicas=args.replicas is not None)
    engine_config(args.model, given | {"device": "cpu"})  # So that a bad option is refused before Ray is started.
    if args.uds and args.replicas:
        raise ValueError("--uds cannot be used with --replicas, since Ray Serve listens only on a port")
    if args.trainer_dir and args.replicas:
        raise ValueError("--trainer-dir cannot be used with --replicas, since a change would reach only one of them")
    if args.uds and (args.host, args.port) != (_HOST, _PORT):
        warnings.warn("--host and --port have no effect beside --uds.", AutodeployWarning, stacklevel=1)
    if not (args.uds or gate.is_loopback(args.host)) and settings["api_key"] is None:
        message = f"Anyone who can reach {args.host} can use this server, since it has no --api-key."
        warnings.warn(message, AutodeployWarning, stacklevel=1)
    if args.replicas:
        from autodeploy.scale.cluster import connect, plan_replicas
        from autodeploy.scale.serving import serve_replicas

        for name in tls.keys() & {"ssl_cert_reqs", "ssl_ciphers"}:
            raise ValueError(f"{flag_of(name)} cannot be used with --replicas, since Ray Serve has no such option")
        port = args.port
        if args.ray_address is None or not port:
            with process.bind(args.host, port) as free:
                port = free.getsockname()[1]
        with connect(args.ray_address, replicas=args.replicas):
            replica = plan_replicas(args.model, given, args.replicas, args.threads)
            serve_replicas(replica, args.replicas, settings, args.host, port, args.drain_seconds, **tls)
        return 0
    open_llm = functools.partial(options.leading_llm, args.model, given)
    is_launched = (args.world_size or 1) > 1 and int(os.environ.get("WORLD_SIZE", 1)) > 1
    rank = int(os.environ.get("RANK", 0)) if is_launched else 0
    if rank and rank % args.world_size:
        open_llm()  # It only serves its group's first rank, and exits with that.
    if rank and args.uds:
        raise ValueError("--uds names one socket, but several groups of --world-size processes were launched")
    with process.bind_unix(args.uds) if args.uds else process.bind(args.host, 0 if rank else args.port) as bound:
        serve_in_two_processes(open_llm, bound, ServerConfig(**settings), args.drain_seconds, **tls)
    return 0
