import pytest
import torch

from autodeploy.kernels import ops
from autodeploy.kernels.cache_format import CACHE_FORMATS, CacheEntry
from tests.kernels.cases import ints, randn


@pytest.mark.parametrize("name", CACHE_FORMATS)
@pytest.mark.parametrize(("entry", "values"), [(CacheEntry(2, 24, 20), 2 * (24 + 32)), (CacheEntry(1, 40, 0), 40)])
def test_a_token_takes_the_bytes_that_are_allocated_for_it(name, entry, values):
    form = CACHE_FORMATS[name]
    caches = form.allocate(48, entry)
    assert (str(form), form.bytes_per_token(entry)) == (name, values * form.dtype.itemsize)
    assert sum(cache.nbytes for cache in caches) == 48 * form.bytes_per_token(entry)
    assert form.bytes_per_token(CacheEntry.of(*caches)) == form.bytes_per_token(entry)


@pytest.mark.parametrize("name", CACHE_FORMATS)
def test_the_imitated_rounding_is_the_kernels(name):
    """A lone token attends only to itself, so its result is its value as the cache holds it."""
    form, x = CACHE_FORMATS[name], randn(1, 32)
    tables = ints([[0, 1, 0, 1]]), None, ints([[0]])
    attended = ops.paged_attention(x, x, x, *form.allocate(16, CacheEntry(1, 32, 32)), *tables, 16, 1.0, 0, True)
    assert torch.equal(attended, form.rounded(x))
    assert torch.equal(attended, x) != form.is_lossy
