"""TRL's GRPO trainer, with its rollouts from this engine; see docs/guide/grpo.md. It needs `autodeploy[trl]`."""

import importlib.util

if importlib.util.find_spec("trl") is None:
    raise ModuleNotFoundError("GRPO needs TRL, which is an extra: pip install '.[trl]' in a clone", name="trl")

from autodeploy.trl.trainer import GRPOTrainer

__all__ = ["GRPOTrainer"]
