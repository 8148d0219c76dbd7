"""Keeps the embeddings of recent images, since each turn of a conversation brings the earlier ones again."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from autodeploy.base.allowance import until_revoked
from autodeploy.base.errors import UnsupportedModelError
from autodeploy.base.memory import free_bytes
from autodeploy.chat.images import ImageEmbedder, PromptImage
from autodeploy.core.kv_cache_spec import KVCacheSpec
from autodeploy.runtime.cache.manager import KVCacheManager
from autodeploy.runtime.request import Request

_SHARE_OF_FREE_MEMORY = 0.05


def image_budget(kv_cache: KVCacheManager, max_seq_len: int, embedder: ImageEmbedder) -> int:
    """Room for as many tokens as the prefix cache holds, if memory allows, and always for those of one context."""
    if not kv_cache.enable_prefix_caching:
        return 0
    pages = max((group.pool.num_pages for group in kv_cache.groups if isinstance(group.spec, KVCacheSpec)), default=0)
    like_kv_cache = pages * kv_cache.page_size * embedder.bytes_per_token
    affordable = int(_SHARE_OF_FREE_MEMORY * free_bytes())
    return max(min(like_kv_cache, affordable), max_seq_len * embedder.bytes_per_token)


def _digest(image: Any) -> bytes:
    digest = hashlib.sha256(repr(image.size).encode())
    digest.update(image.tobytes())
    return digest.digest()


class ImageCache:
    """Shares an image's embeddings between requests that have the same salt, and drops the least recently used.

    A request holds its own until it ends, so the engine never waits for any, even after a preemption.
    """

    def __init__(self, embedder: ImageEmbedder, max_bytes: int) -> None:
        self.lock = threading.Lock()  # It is not held while an image is embedded.
        self.max_bytes = max_bytes
        self.num_bytes = 0
        self._embedder = embedder
        self._generation = 0  # Each has weights of its own.
        self._kept: OrderedDict[tuple[str | None, bytes], torch.Tensor] = OrderedDict()

    def place(self, ids: Sequence[int], images: Sequence[Any], salt: str | None) -> tuple[PromptImage, ...]:
        """Pairs each image's embeddings with the positions of its placeholder tokens."""
        generation = self._generation
        digests = list(map(_digest, images))
        states = self._take(digests, salt)  # All at once, so that a new image does not push the others out.
        for digest, image in until_revoked(zip(digests, images, strict=True)):
            if digest not in states:
                states[digest] = self._embedder.embed(image)
                self._keep((salt, digest), states[digest], generation)
        positions = [at for at, token in enumerate(ids) if token == self._embedder.image_token]
        if len(positions) != sum(len(states[digest]) for digest in digests):
            raise UnsupportedModelError("this model gives an image other tokens beside others than alone")
        placed = []
        for digest, image in zip(digests, images, strict=True):
            count = len(states[digest])
            placed.append(PromptImage(positions[:count], states[digest], digest, image, generation))
            del positions[:count]
        return tuple(placed)

    def refresh(self, request: Request) -> None:
        """Embeds a request's images again if the weights have changed since. Nothing runs on the old embeddings."""
        if any(placed.generation != self._generation for placed in request.images):
            fresh = self.place(request.prompt, [placed.image for placed in request.images], request.cache_salt)
            for old, new in zip(request.images, fresh, strict=True):
                old.states.copy_(new.states)

    def outdate(self) -> None:
        """Call it once the weights have changed. What is being embedded meanwhile is not kept either."""
        with self.lock:
            self._kept.clear()
            self.num_bytes = 0
            self._generation += 1

    def clear(self) -> None:
        with self.lock:
            self._kept.clear()
            self.num_bytes = 0

    def _take(self, digests: Iterable[bytes], salt: str | None) -> dict[bytes, torch.Tensor]:
        with self.lock:
            found = {digest: self._kept[salt, digest] for digest in digests if (salt, digest) in self._kept}
            for digest in found:
                self._kept.move_to_end((salt, digest))
            return found

    def _keep(self, key: tuple[str | None, bytes], states: torch.Tensor, generation: int) -> None:
        with self.lock:
            if key not in self._kept and generation == self._generation:
                self._kept[key] = states
                self.num_bytes += states.nbytes
            while self.num_bytes > self.max_bytes:
                self.num_bytes -= self._kept.popitem(last=False)[1].nbytes
