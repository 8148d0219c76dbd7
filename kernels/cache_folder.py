"""Where compiled things are kept. The folder is always safe to delete."""

import os
from pathlib import Path


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "autodeploy"
    return Path(os.environ.get("AUTODEPLOY_CACHE") or default)
