// One layer's paged cache. Slots come in blocks of 16: keys as [head, block, dim, 16], so that one
// vector holds one dimension of 16 keys, and values as [head, block, 16, dim padded to 16].
#pragma once

#include "spans.h"
#include "vec.h"

namespace ad {

struct KvCache {
  const Tensor &keys, &values, &pages;
  const i64 page_size;

  KvCache(const Tensor& keys, const Tensor& values, const Tensor& pages, i64 page_size, const Spans& spans)
      : keys(keys), values(values), pages(pages), page_size(page_size) {
    require(keys.ndim == 4 && values.ndim == 4 && keys.dtype == values.dtype && keys.shape[3] == kLanes &&
                values.shape[0] == heads() && values.shape[1] == keys.shape[1] && values.shape[2] == kLanes &&
                value_stride() % kLanes == 0 && heads() > 0 && key_dim() > 0,
            "k_cache and v_cache do not have the paged layout");
    require(page_size > 0 && pages.rows() == spans.size(), "pages needs one row per span, and a positive page size");
    const i64 page_count = keys.shape[1] * kLanes / page_size;
    for (i64 b = 0; b < spans.size(); ++b) {
      const i64 needed = spans[b].rows ? ceil_div(spans[b].end(), page_size) : 0;
      require(needed <= pages.cols(), "a span reaches past its page table");
      for (i64 i = 0; i < needed; ++i) require(pages.ints(b)[i] >= 0 && pages.ints(b)[i] < page_count, "a page lies outside the cache");
    }
  }

  i64 heads() const { return keys.shape[0]; }
  i64 key_dim() const { return keys.shape[2]; }
  i64 value_stride() const { return values.shape[3]; }
  i64 slot(i64 request, i64 index) const { return pages.ints(request)[index / page_size] * page_size + index % page_size; }

  // A key's dimensions lie kLanes apart.
  template <class T>
  T* key(i64 head, i64 slot) const { return keys.row<T>(head) + slot / kLanes * key_dim() * kLanes + slot % kLanes; }
  template <class T>
  T* value(i64 head, i64 slot) const { return values.row<T>(head) + slot * value_stride(); }
};

}  // namespace ad
