"""Checks that the ranks, each of which opens the target's files for itself, have opened one checkpoint."""

import hashlib
from pathlib import Path

from autodeploy.base.errors import CheckpointError
from autodeploy.core.interfaces import RankGroup
from autodeploy.factories.target.causal_lm import CausalLMFactory

_SAMPLES = 256
_SAMPLE_BYTES = 4096


def _sampled_digest(file: Path) -> bytes:
    """Of evenly spaced parts of a large file, and of all of a small one."""
    size = file.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with file.open("rb", buffering=0) as stream:
        for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
            stream.seek(start)
            digest.update(stream.read(_SAMPLE_BYTES))
    return digest.digest()


def _digests(target: CausalLMFactory) -> dict[str, bytes]:
    """By names that do not depend on where a copy lies."""
    files: dict[str, Path] = {}
    for owner, source in (("model", target), ("adapter", target.adapter)):
        if source and source.checkpoint:
            files |= {f"the {owner}'s weight file {n}": file for n, file in enumerate(source.checkpoint.files, 1)}
    if target.has_file("config.json"):
        files["config.json"] = target.folder / "config.json"
    return {name: _sampled_digest(file) for name, file in files.items()}


def check_same_checkpoint(target: CausalLMFactory, ranks: RankGroup) -> None:
    """Raises on every rank if any two have different copies.

    Ranks that share a file need no more than this meeting: all have opened it by now, and each will check at the end
    of its load that it has not changed since.
    """
    first, *others = ranks.exchange(_digests(target))
    for rank, other in enumerate(others, 1):
        if differing := sorted(name for name in first.keys() | other.keys() if first.get(name) != other.get(name)):
            raise CheckpointError(
                f"Ranks 0 and {rank} have different checkpoints as {target.name}: {differing[0]} differs. "
                "Give all ranks the same files, and for a Hub id the same revision"
            )
