"""The program of a rank that `spawn_ranks` has started: `rank_main STORE RANK`, with its orders on standard input."""

import os
import pickle
import sys
import warnings

from torch import distributed

from autodeploy.base.errors import RankError
from autodeploy.compiler.build import build, open_target
from autodeploy.compiler.spawn import READY
from autodeploy.runtime.distributed.group import TensorParallelGroup


def main() -> int:
    meeting, rank = sys.argv[1], int(sys.argv[2])
    warnings.simplefilter("ignore")  # Rank 0 gives the same ones.
    with os.fdopen(os.dup(1), "wb") as reply:
        os.dup2(2, 1)
        try:
            config, aux_hidden_layers = pickle.load(sys.stdin.buffer)
        except (AttributeError, ImportError) as error:
            reply.write(f"the passes in transforms must be importable, from outside __main__: {error}".encode())
            return 1
        reply.write(READY)
    try:
        ranks = TensorParallelGroup(distributed.FileStore(meeting, -1), rank, config.world_size, is_spawned=True)
        ranks.exchange(None)
        build(config, open_target(config), None, aux_hidden_layers, ranks).client.shutdown()
    except RankError:  # Whoever is left of rank 0 says so.
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
