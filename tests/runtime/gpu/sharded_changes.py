"""Under torchrun: two emulated GPUs take an adapter, an update and sleep."""

import sys
from pathlib import Path

from tests.runtime.gpu.emulation import emulated
from tests.runtime.gpu.weight_checks import assert_ranks_follow_every_change

if __name__ == "__main__":
    with emulated():
        assert_ranks_follow_every_change(Path(sys.argv[1]))
