// A prefetcher for the keys and values that attention needs next: a cache line at a time, while it computes on others.
#pragma once

#include "kv_cache.h"

namespace ad {

// Keys and values take turns, since memory gives more to two streams than to one. Loops work on a copy, in registers.
// A latent cache has only the stream of keys.
class Lookahead {
 public:
  Lookahead() = default;

  template <class T>
  static Lookahead at(const KvCache& cache, i64 request, i64 head, i64 start, i64 end) {
    const i64 key_bytes = cache.key_dim() * kLanes * sizeof(T), value_bytes = cache.value_stride() * kLanes * sizeof(T);
    static thread_local Scratch scratch;
    Lookahead made;
    const char** piece =
        scratch.reserve<const char*>(ceil_div(end - start, kLanes) * ((key_bytes + value_bytes) / kPiece + 2));
    made.pieces_ = piece;
    for (i64 index = start; index < end; index += kLanes) {
      const i64 block = cache.slot(request, index) / kLanes * kLanes;
      for (i64 offset = 0; offset < std::max(key_bytes, value_bytes); offset += kPiece) {
        if (offset < key_bytes) *piece++ = reinterpret_cast<const char*>(cache.key<T>(head, block)) + offset;
        if (offset < value_bytes) *piece++ = reinterpret_cast<const char*>(cache.value<T>(head, block)) + offset;
      }
    }
    made.end_ = (piece - made.pieces_) * kPiece;
    return made;
  }

  // Keeps pace with a loop that has used this many bytes.
  template <i64 Bytes>
  AD_INLINE void advance() {
    if (done_ >= end_) return;
    const char* line = pieces_[done_ / kPiece] + done_ % kPiece;
    AD_UNROLL
    for (i64 offset = 0; offset < Bytes; offset += 64) __builtin_prefetch(line + offset, 0, 2);
    done_ += std::max<i64>(Bytes, 64);
  }

 private:
  static constexpr i64 kPiece = 512;  // Bytes of one stream before the other's turn.
  const char* const* pieces_ = nullptr;
  uint64_t done_ = 0, end_ = 0;
};

}  // namespace ad
