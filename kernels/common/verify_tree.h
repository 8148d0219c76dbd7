// The two acceptance rules. Both walk down from the root, trying each node's children in order.
#pragma once

#include "portable.h"

namespace ad {

// The arguments that the rules share, in their order.
struct LinkedTrees {
  Ints predicts, accept_index, accept_token_num, candidates, slots, first_child, next_sibling;

#ifndef __CUDACC__
  explicit LinkedTrees(Args& args)
      : predicts(args.tensor(), "predicts", -1),
        accept_index(args.tensor(), "accept_index", -1, -1),
        accept_token_num(args.tensor(), "accept_token_num", requests()),
        candidates(args.tensor(), "candidates", requests(), -1),
        slots(args.tensor(), "retrive_index", requests(), nodes()),
        first_child(args.tensor(), "retrive_next_token", requests(), nodes()),
        next_sibling(args.tensor(), "retrive_next_sibling", requests(), nodes()) {
    require(nodes() >= 1 && nodes() <= kMaxNodes, "candidates must have 1 to 4096 nodes per request");
    require(accept_index.cols >= 1, "accept_index needs a column for the root");
  }
#endif

  AD_ANYWHERE i64 requests() const { return accept_index.rows; }
  AD_ANYWHERE i64 nodes() const { return candidates.cols; }

  // Leaves in the block's scratch the link that leads to each node, or -1. Every thread reaches every sync.
  AD_STAGE Fault check_links(Block& block, i64 b, i64 slot_count) const {
    const auto target = [&](i64 link) { return (link % 2 ? next_sibling : first_child)(b, link / 2); };
    int16_t* incoming = block.scratch();
    for (i64 node = block.thread(); node < nodes(); node += block.size()) incoming[node] = -1;
    block.sync();
    for (i64 link = block.thread(); link < 2 * nodes(); link += block.size())
      if (const i64 to = target(link); to > 0 && to < nodes()) incoming[to] = static_cast<int16_t>(link);
    block.sync();
    for (i64 link = block.thread(); link < 2 * nodes(); link += block.size()) {
      const i64 to = target(link);
      if (to < -1 || to >= nodes()) return Fault::link;
      if (to >= 0 && (incoming[to] != link || link == 1)) return Fault::not_a_tree;
    }
    for (i64 node = block.thread(); node < nodes(); node += block.size()) {
      if (slots(b, node) < 0 || slots(b, node) >= slot_count) return Fault::slot;
      for (i64 at = node, steps = 0; incoming[at] >= 0; at = incoming[at] / 2)
        if (++steps > nodes()) return Fault::not_a_tree;
    }
    return Fault::none;
  }

  struct End {
    i64 node, accepted;
  };

  // `choose(node)` gives the accepted child, or -1. Every thread walks, and one writes.
  template <class Choose>
  AD_DEVICE End walk(i64 b, bool writes, Choose choose) const {
    End end{0, 0};
    if (writes) accept_index.set(b, 0, slots(b, 0));
    while (end.accepted + 1 < accept_index.cols) {
      const i64 child = choose(end.node);
      if (child < 0) break;
      if (writes) {
        predicts.set(slots(b, end.node), candidates(b, child));
        accept_index.set(b, end.accepted + 1, slots(b, child));
      }
      end = {child, end.accepted + 1};
    }
    if (writes) accept_token_num.set(b, end.accepted);
    return end;
  }
};

struct VerifyGreedy : LinkedTrees {
  Ints chosen;

#ifndef __CUDACC__
  explicit VerifyGreedy(Args args) : LinkedTrees(args), chosen(args.tensor(), "target_predict", requests(), nodes()) {}
#endif

  AD_STAGE Fault check(Block& block, i64 b) const {
    return check_links(block, b, predicts.size() < chosen.size() ? predicts.size() : chosen.size());
  }

  AD_STAGE void run(Block& block, i64 b) const {
    if (block.thread() != 0) return;
    const End end = walk(b, true, [&](i64 node) {
      i64 child = first_child(b, node);
      while (child >= 0 && candidates(b, child) != chosen[slots(b, node)]) child = next_sibling(b, child);
      return child;
    });
    predicts.set(slots(b, end.node), chosen[slots(b, end.node)]);
  }
};

struct SampleTargetOnly : LinkedTrees {
  const float *coins, *target, *final_coins;
  float* rejected;
  i64 vocabulary;
  float threshold_single, threshold_acc;

#ifndef __CUDACC__
  explicit SampleTargetOnly(Args args) : LinkedTrees(args) {
    coins = floats_of(args.tensor(), "uniform_samples", {requests(), nodes()});
    const Tensor& probabilities = args.tensor();
    target = floats_of(probabilities, "target_probs", {requests(), nodes(), -1});
    vocabulary = probabilities.shape[2];
    require(vocabulary >= 1 && vocabulary <= 1 << 24, "target_probs must have 1 to 16,777,216 tokens");
    rejected = floats_of(args.tensor(), "draft_probs", {requests(), nodes(), vocabulary});
    threshold_single = args.real();
    threshold_acc = args.real();
    require(threshold_single >= 0 && threshold_single <= 1, "threshold_single must lie from 0 to 1");
    require(threshold_acc >= 0 && threshold_acc <= 1, "threshold_acc must lie from 0 to 1");
    threshold_acc = std::max(threshold_acc, 1e-9f);
    args.integer();  // `deterministic` can only be met.
    final_coins = floats_of(args.tensor(), "uniform_samples_for_final_sampling", {requests()});
  }
#endif

  AD_STAGE Fault check(Block& block, i64 b) const {
    if (const Fault fault = check_links(block, b, predicts.size()); fault != Fault::none) return fault;
    for (i64 node = block.thread(); node < nodes(); node += block.size())
      if (block.scratch()[node] >= 0 && (candidates(b, node) < 0 || candidates(b, node) >= vocabulary))
        return Fault::token;
    return Fault::none;
  }

  AD_STAGE void run(Block& block, i64 b) const {
    const bool writes = block.thread() == 0;
    const End end = walk(b, writes, [&](i64 node) {
      const i64 row = b * nodes() + node;
      float total = 0;
      i64 child = first_child(b, node);
      for (; child >= 0; child = next_sibling(b, child)) {
        const i64 at = row * vocabulary + candidates(b, child);
        total += target[at];
        if (coins[row] <= total / threshold_acc || target[at] >= threshold_single) break;
        if (writes) rejected[at] = target[at];
      }
      return child;
    });
    block.sync();
    const i64 start = (b * nodes() + end.node) * vocabulary;
    const i64 token =
        draw(block, target + start, end.accepted + 1 < accept_index.cols ? rejected + start : nullptr, final_coins[b]);
    if (writes) predicts.set(slots(b, end.node), token);
  }

 private:
  // The first token at which the running sum of weights passes that share of their total. Weights are rounded up to
  // multiples of 2^-38 and summed as integers, so the result is the same for every block size and device.
  AD_STAGE i64 draw(Block& block, const float* plus, const float* minus, float share) const {
    const auto sum = [&](i64 low, i64 high) {
      i64 thread_sum = 0;
      for (i64 i = low + block.thread(); i < high; i += block.size()) {
        const float weight = minus ? plus[i] - minus[i] : plus[i];
        if (weight > 0) thread_sum += static_cast<i64>(ceilf((weight < 1 ? weight : 1) * 0x1p38f));
      }
      return block.sum(thread_sum);
    };
    const i64 total = sum(0, vocabulary);
    if (total == 0 || share >= 1) return vocabulary - 1;
    i64 goal = share > 0 ? static_cast<i64>(static_cast<double>(share) * static_cast<double>(total)) : 0;
    i64 low = 0;
    for (i64 high = vocabulary; high - low > 1;) {
      const i64 middle = (low + high) / 2, left = sum(low, middle);
      if (left > goal)
        high = middle;
      else
        low = middle, goal -= left;
    }
    return low;
  }
};

}  // namespace ad
