// How a packed batch is described; see "Step inputs" in docs/internals/architecture.md.
#pragma once

#include "../common/tensor.h"

namespace ad {

// One request's rows. They take consecutive cache indices; those from tree_start on are tree nodes.
struct Span {
  i64 first_row, rows, first_index, tree_start;

  i64 end() const { return first_index + rows; }
  i64 nodes() const { return rows ? std::max<i64>(end() - tree_start, 0) : 0; }
  i64 row_of(i64 index) const { return first_row + index - first_index; }
};

class Spans {
 public:
  explicit Spans(const Tensor& table) : table_(table) {
    constexpr i64 kLimit = i64{1} << 31;
    require(table.cols() == 4, "spans must have four columns");
    for (i64 b = 0; b < size(); ++b) {
      const Span span = (*this)[b];
      require(span.first_row == rows_, "spans must cover the rows in order");
      for (i64 value : {span.rows, span.first_index, span.tree_start})
        require(value >= 0 && value < kLimit, "a span holds a value out of range");
      rows_ += span.rows;
    }
  }

  i64 size() const { return table_.rows(); }
  i64 rows() const { return rows_; }
  Span operator[](i64 b) const {
    const i64* row = table_.ints(b);
    return {row[0], row[1], row[2], row[3]};
  }

  // A parent precedes its child, which also rules out cycles.
  void check_trees(const Tensor& parents) const {
    require(parents.rows() == size(), "parents needs one row per span");
    for (i64 b = 0; b < size(); ++b) {
      const i64 nodes = (*this)[b].nodes();
      require(nodes <= parents.cols(), "a tree has more nodes than parents has columns");
      for (i64 node = 0; node < nodes; ++node) {
        const i64 parent = parents.ints(b)[node];
        require(node ? parent >= 0 && parent < node : parent == -1,
                "the root's parent must be -1, and every other node's an earlier node");
      }
    }
  }

 private:
  const Tensor& table_;
  i64 rows_ = 0;
};

// The length of a row that is padded with -1.
inline i64 used_length(const Tensor& table, i64 row) {
  return std::find_if(table.ints(row), table.ints(row) + table.cols(), [](i64 v) { return v < 0; }) - table.ints(row);
}

// The length of request b's accepted path, checked to be nodes of its tree in rising order.
inline i64 path_length(const Tensor& paths, i64 b, const Span& span) {
  const i64 length = used_length(paths, b);
  for (i64 i = 0; i < length; ++i) {
    const i64 node = paths.ints(b)[i];
    require(node < span.nodes() && (i ? node > paths.ints(b)[i - 1] : node == 0),
            "a path must rise from the root of its tree");
  }
  return length;
}

}  // namespace ad
