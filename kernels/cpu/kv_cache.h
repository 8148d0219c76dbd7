// A layer's cache, with the page tables of a batch.
#pragma once

#include "../common/cache_layout.h"
#include "spans.h"
#include "vec.h"

namespace ad {

static_assert(CacheLayout::kBlock == kLanes);

struct KvCache : CacheLayout {
  const Tensor& pages;

  KvCache(const Tensor& keys, const Tensor& values, const Tensor& pages, i64 page_size, const Spans& spans)
      : CacheLayout(keys, values, page_size), pages(pages) {
    require(pages.rows() == spans.size(), "pages needs one row per span");
    for (i64 b = 0; b < spans.size(); ++b) {
      const i64 needed = spans[b].rows ? ceil_div(spans[b].end(), page_size) : 0;
      require(needed <= pages.cols(), "a span reaches past its page table");
      for (i64 i = 0; i < needed; ++i) require(holds(pages.ints(b)[i]), "a page lies outside the cache");
    }
  }

  i64 slot(i64 request, i64 index) const { return pages.ints(request)[index / page_size] * page_size + index % page_size; }
};

}  // namespace ad
