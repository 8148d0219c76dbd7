"""Starts the other ranks on this machine. Each runs `rank_main`."""

import contextlib
import dataclasses
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from torch import distributed

from autodeploy.base import device
from autodeploy.base.errors import RankError, summary
from autodeploy.core.config import EngineConfig
from autodeploy.factories.checkpoint import hub
from autodeploy.factories.target.causal_lm import CausalLMFactory
from autodeploy.factories.target.in_memory import InMemoryFactory
from autodeploy.runtime.distributed.group import TensorParallelGroup

READY = b"ready\n"


def _orders(config: EngineConfig, target: CausalLMFactory, aux_hidden_layers: tuple[int, ...]) -> bytes:
    if isinstance(target, InMemoryFactory):
        raise ValueError("world_size above 1 starts processes that load the model themselves: give its folder")
    plain = dataclasses.replace(
        config,
        model=hub.Resolved(target.name, target.location.absolute()),
        hf_config_path=config.hf_config_path and target.folder.absolute(),
        adapter=target.adapter.folder.absolute() if target.adapter else None,
        tokenizer=None,
        speculative_config=None,
        trust_remote_code=target.trust_remote_code,
    )
    try:
        return pickle.dumps((plain, aux_hidden_layers))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ValueError(
            f"With several ranks, the passes in transforms must be importable: {summary(error)}"
        ) from error


def spawn_ranks(
    config: EngineConfig, target: CausalLMFactory, aux_hidden_layers: tuple[int, ...]
) -> TensorParallelGroup:
    orders, size = _orders(config, target, aux_hidden_layers), config.world_size
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(folder).absolute()) for folder in sys.path)}
    if config.device != "cpu" and (problem := device.gpu_problem(device.gpu_index(config.device, size - 1))):
        raise ValueError(f"world_size={size} needs a GPU for each rank: {problem}")
    with contextlib.ExitStack() as on_failure:
        folder = tempfile.TemporaryDirectory()
        meeting, children = str(Path(on_failure.enter_context(folder)) / "store"), []
        for rank in range(1, size):
            command = [sys.executable, "-P", "-m", "autodeploy.compiler.rank_main", meeting, str(rank)]
            # In a session of its own, it is spared the terminal's Ctrl-C, which only aborts requests.
            pipe = subprocess.PIPE
            children.append(subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, start_new_session=True))
            on_failure.callback(children[-1].wait)
            on_failure.callback(children[-1].kill)
        for rank, child in enumerate(children, 1):
            assert child.stdin and child.stdout
            with contextlib.suppress(BrokenPipeError), child.stdin:
                child.stdin.write(orders)
            with child.stdout:
                if not (reply := child.stdout.read()).endswith(READY):
                    raise RankError(f"Rank {rank} could not start: {reply.decode(errors='replace') or 'it died'}")
        ranks = TensorParallelGroup(distributed.FileStore(meeting, -1), 0, size, is_spawned=True, children=children)
        ranks.exchange(None)
        on_failure.pop_all()
    if config.device == "cpu":  # Only NCCL needs the store after this.
        folder.cleanup()
    ranks.store_folder = folder
    return ranks
