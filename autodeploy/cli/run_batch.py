"""Answer a file of requests in OpenAI's batch format. The same command resumes an interrupted run."""

import argparse
import os
from pathlib import Path
from typing import Any

from autodeploy.cli import options, server_flags
from autodeploy.compat.options import engine_config
from autodeploy.core.config import ENGINE_OPTIONS, EngineConfig
from autodeploy.serve.config import ServerConfig

# A run may resume with other values of these, and of the server's limits. Any other setting decides the answers.
_FREE_TO_CHANGE = {
    "speculative_config",
    "device",
    "trust_remote_code",
    "kv_cache_config",
    "max_seq_len",
    "max_batch_size",
    "max_num_tokens",
    "world_size",
    "disable_overlap_scheduler",
    "enforce_eager",
    "served_model_name",
    "enable_lora",
    "lora_modules",  # Each answer depends only on its own adapter.
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-i", "--input-file", type=Path, required=True, metavar="IN", help="a request on each line")
    parser.add_argument(
        "-o", "--output-file", type=Path, required=True, metavar="OUT", help="a new file, or an earlier run's"
    )
    server_flags.add_answer_options(parser)


def _wherever_it_is_run(value: Any) -> Any:
    return Path(value).resolve() if isinstance(value, str) and os.path.exists(value) else value  # noqa: PTH110


def _deciding_settings(config: EngineConfig, server: dict[str, Any]) -> dict[str, Any]:
    """Defaults are left out, so that a release with a new option resumes an earlier one's run."""
    from autodeploy.serve.batch.results import content_of

    chosen = {entry.name: value for entry in ENGINE_OPTIONS if (value := getattr(config, entry.name)) != entry.default}
    chosen |= {name: value for name, value in server.items() if value not in (None, getattr(ServerConfig, name))}
    if config.adapter is not None:
        chosen["adapter"] = content_of(config.adapter)
    names = sorted(name for name in chosen.keys() - _FREE_TO_CHANGE if not name.startswith("max_"))
    return {"model": _wherever_it_is_run(config.model)} | {name: _wherever_it_is_run(chosen[name]) for name in names}


def run(args: argparse.Namespace) -> int:
    from autodeploy.serve.app import create_app  # The other commands start sooner without FastAPI.
    from autodeploy.serve.batch.input_file import read_batch
    from autodeploy.serve.batch.job import Job
    from autodeploy.serve.batch.output_file import opened_output
    from autodeploy.serve.batch.results import Results

    server = server_flags.answer_options(args)
    given = options.llm_options(args)
    config = engine_config(args.model, given | {"device": "cpu"})
    is_under_torchrun = config.world_size > 1 and "RANK" in os.environ
    if is_under_torchrun and os.environ["RANK"] != "0":
        options.leading_llm(args.model, given)  # It exits when the first rank has finished.
    limits = ServerConfig(**server)
    requests, bad_lines = read_batch(args.input_file, limits.max_body_bytes)
    with opened_output(args.output_file) as output:
        results = Results(_deciding_settings(config, server), limits.modules)
        job = Job(requests, bad_lines, output, results)
        if job.unanswered or is_under_torchrun:  # The other ranks wait for this one.
            with options.leading_llm(args.model, given) as llm:
                # As many again as a batch holds are ready to take the places that come free.
                app = create_app(llm, max_queue=max(ServerConfig.max_queue, config.max_batch_size), **server)
                job.begin()
                job.answer(app, 2 * config.max_batch_size, config.seed)
        else:
            job.begin()
        job.finish()
    return 0
