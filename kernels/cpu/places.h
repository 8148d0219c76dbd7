// The outputs of a packed weight that some rows are written to.
#pragma once

#include "weight_format.h"

namespace ad {

inline void require_places(const Tensor& places, const Tensor& panels) {
  for (i64 r = 0; r < places.rows(); ++r)
    require(*places.ints(r) >= 0 && *places.ints(r) < panels.rows() * kPanel, "a place lies outside the panels");
}

// Whether the 16 rows from `first` on are one panel's, in order.
inline bool is_whole_panel(const Tensor& places, i64 first) {
  const i64 place = *places.ints(first);
  bool is_panel = first + kPanel <= places.rows() && place % kPanel == 0;
  for (i64 r = 1; is_panel && r < kPanel; ++r) is_panel = *places.ints(first + r) == place + r;
  return is_panel;
}

}  // namespace ad
