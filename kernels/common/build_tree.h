// From each node's parent to its depth, its slot, its first child and its next sibling.
#pragma once

#include "portable.h"

namespace ad {

struct BuildTree {
  Ints parents, depths, slots, first_child, next_sibling;

#ifndef __CUDACC__
  explicit BuildTree(Args args)
      : parents(args.tensor(), "parents", -1, -1),
        depths(output(args)),
        slots(output(args)),
        first_child(output(args)),
        next_sibling(output(args)) {}

  i64 requests() const { return parents.rows; }
#endif

  AD_STAGE Fault check(Block& block, i64 b) const {
    for (i64 node = block.thread(); node < parents.cols; node += block.size()) {
      const i64 parent = parents(b, node);
      if (parent < -1 || parent >= node || (parent >= 0 && node > 1 && parents(b, node - 1) == -1))
        return Fault::parent;
    }
    return Fault::none;
  }

  AD_STAGE void run(Block& block, i64 b) const {
    for (i64 node = block.thread(); node < parents.cols; node += block.size()) {
      const i64 parent = parents(b, node);
      i64 depth = 0;
      for (i64 above = parent; above >= 0; above = parents(b, above)) ++depth;
      depths.set(b, node, node && !depth ? -1 : depth);
      slots.set(b, node, b * parents.cols + node);
      first_child.set(b, node, child_after(b, node, node));
      next_sibling.set(b, node, parent < 0 ? -1 : child_after(b, parent, node));
    }
  }

 private:
#ifndef __CUDACC__
  // On a device, the caller has allocated the outputs.
  Ints output(Args& args) const {
    require(parents.cols >= 1 && parents.cols <= kMaxNodes, "a tree must have 1 to 4096 nodes");
    Tensor& out = args.output();
    if (out.storage) out.resize(DType::i64, parents.rows, parents.cols);
    return Ints(out, "an output", parents.rows, parents.cols);
  }
#endif

  AD_ANYWHERE i64 child_after(i64 b, i64 parent, i64 node) const {
    while (++node < parents.cols)
      if (parents(b, node) == parent) return node;
    return -1;
  }
};

}  // namespace ad
