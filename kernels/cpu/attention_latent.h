// The values of a latent KV cache, which are the leading dimensions of its keys. Keys lie transposed, so a task copies
// each segment's into rows, once for all its queries. The weighted sum then runs as it does over a value cache.
#pragma once

#include <cstring>
#include <type_traits>

#include "kv_cache.h"
#include "square.h"

namespace ad {

template <class T>
class LatentValues {
 public:
  // `capacity` is the most cache indices that one `gather` covers.
  LatentValues(const KvCache& cache, i64 request, i64 head, i64 value_dim, i64 capacity)
      : cache_(cache),
        request_(request),
        head_(head),
        value_dim_(value_dim),
        stride_(round_up(value_dim, kLanes) + kSkew) {
    static thread_local Scratch scratch;
    rows_ = scratch.reserve<T>(capacity * stride_);
  }

  i64 stride() const { return stride_; }
  const T* row(i64 index) const { return rows_ + (index - first_) * stride_; }

  // Replaces the rows with those of cache indices [first, end), padded with zeros to whole vectors.
  void gather(i64 first, i64 end) {
    first_ = first;
    for (i64 index = first; index < end;) {
      const i64 slot = cache_.slot(request_, index);
      const i64 lane = slot % kLanes;
      const i64 count = std::min({end - index, kLanes - lane, cache_.page_size - index % cache_.page_size});
      copy_lanes(cache_.key<T>(head_, slot - lane), lane, count, rows_ + (index - first) * stride_);
      index += count;
    }
  }

 private:
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, std::conditional_t<sizeof(T) == 2, uint16_t, uint8_t>>;
  // Rows that lay a power of two apart would compete for a few sets of the first-level cache.
  static constexpr i64 kSkew = 64 / sizeof(T);

  void copy_lanes(const T* block, i64 first_lane, i64 count, T* rows) const {
    alignas(64) Bits square[kSquare];
    for (i64 d = 0; d < value_dim_; d += kLanes) {
      if (d + kLanes <= value_dim_) {
        std::memcpy(square, block + d * kLanes, sizeof(square));
      } else {
        std::fill_n(square, kSquare, Bits{});
        std::memcpy(square, block + d * kLanes, (value_dim_ - d) * kLanes * sizeof(T));
      }
      transpose_square(square);
      for (i64 i = 0; i < count; ++i)
        std::memcpy(rows + i * stride_ + d, square + (first_lane + i) * kLanes, kLanes * sizeof(T));
    }
  }

  const KvCache& cache_;
  const i64 request_, head_, value_dim_, stride_;
  T* rows_;
  i64 first_ = 0;
};

}  // namespace ad
