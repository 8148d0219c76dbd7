"""The hashes under which the prefix cache keeps pages."""

import hashlib

from autodeploy.runtime.request import Sequence


def _root_hash(generation: int, sequence: Sequence) -> bytes:
    """What comes before a first page. Its function is not the pages', so that no salt can stand in for a page."""
    request = sequence.request
    adapter = request.adapter.digest.hex() if request.adapter else "base"
    scope = f"{generation} {sequence.row.rope_shortest} {adapter} {request.cache_salt or ''}"
    return hashlib.blake2s(scope.encode(errors="surrogatepass")).digest()


class PageHashes:
    """A page's hash covers the salt, the adapter, the RoPE frequencies, and every token and image up to the page's end.

    Each is computed when it is needed.
    """

    def __init__(self, page_size: int) -> None:
        self.generation = 0  # Sequences that start in different ones share no hash.
        self._page_size = page_size
        self._known: dict[Sequence, list[bytes]] = {}

    def forget(self, sequence: Sequence) -> None:
        self._known.pop(sequence, None)

    def of_page(self, sequence: Sequence, index: int) -> bytes:
        hashes = self._known.setdefault(sequence, [])
        while len(hashes) <= index:
            start = len(hashes) * self._page_size
            end = start + self._page_size
            tokens = sequence.token_array[start:end].tobytes()
            images = [image.digest for image in sequence.request.images if start <= image.positions[0] < end]
            before = hashes[-1] if hashes else _root_hash(self.generation, sequence)
            hashes.append(hashlib.sha256(b"".join([before, tokens, *images])).digest())
        return hashes[index]
