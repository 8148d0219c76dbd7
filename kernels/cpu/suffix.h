// Finds earlier occurrences of a text's end, and drafts what followed them. `kernels/ops/suffix.py` has the layout.
#pragma once

#include <queue>
#include <vector>

#include "../common/tensor.h"

namespace ad::suffix {

constexpr int kOrders[] = {1, 2, 3, 6, 16}, kOrderCount = std::size(kOrders);
constexpr i64 kStepsPerChain = 16, kEnoughMatches = 12;
constexpr double kLeastChance = 0.024;

class Index {
 public:
  Index(const Tensor& table, const char* name) : table_(table) {
    require(table.dtype == DType::i32, "a suffix index must be an int32 tensor");
    require_shape(table, name, {-1, 1 + 2 * kOrderCount});
    require(table.rows() >= 3 && table.rows() <= INT32_MAX && (cell(0, 0) == 0 || holds(cell(0, 0))),
            "a suffix index is too small, or damaged");
  }

  bool holds(i64 slot) const { return slot > 0 && slot < table_.rows(); }
  i64 after(i64 slot) const { return slot + 1 < table_.rows() ? slot + 1 : 1; }
  i64 before(i64 slot) const { return slot > 1 ? slot - 1 : table_.rows() - 1; }
  i64 last() const { return cell(0, 0) ? cell(0, 0) : table_.rows() - 1; }
  i64 token(i64 slot) const { return i64{cell(slot, 0)} - 1; }
  int32_t& link(i64 slot, int order) const { return cell(slot, 1 + order); }
  int32_t& head(uint64_t hash, int order) const { return cell((hash >> 32) % table_.rows(), 1 + kOrderCount + order); }

  // Hashes the text that ends at `slot`, at each order. Returns how many orders that text is long enough for.
  int hash(i64 slot, uint64_t* hashes) const {
    int order = 0;
    uint64_t state = 0;
    for (int length = 1; order < kOrderCount && token(slot) >= 0; ++length, slot = before(slot)) {
      state = (state + token(slot) + 1) * 0x9e3779b97f4a7c15u;
      if (length == kOrders[order]) hashes[order++] = state;
    }
    return order;
  }

  void append(i64 token) const {
    const i64 slot = cell(0, 0) = after(last());
    cell(slot, 0) = std::max<i64>(token, -1) + 1;
    cell(after(slot), 0) = 0;  // Keeps the newest text apart from the oldest.
    uint64_t hashes[kOrderCount];
    for (int order = 0, orders = hash(slot, hashes); order < orders; ++order) {
      link(slot, order) = head(hashes[order], order);
      head(hashes[order], order) = slot;
    }
  }

 private:
  int32_t& cell(i64 row, i64 column) const { return table_.row<int32_t>(row)[column]; }
  Tensor table_;
};

// An occurrence of the last `length` tokens, which ends at `slot`.
struct Match {
  const Index* index;
  i64 slot, length;
  double trust;

  double evidence() const { return trust * length; }
};

inline void find_matches(const Index& request, const Index& index, double trust, i64 shortest, i64 longest,
                         std::vector<Match>& matches) {
  uint64_t hashes[kOrderCount];
  const i64 first = matches.size();
  for (int order = request.hash(request.last(), hashes) - 1; order >= 0 && std::ssize(matches) - first < kEnoughMatches;
       --order) {
    if (kOrders[order] > longest) continue;
    i64 slot = index.head(hashes[order], order);
    for (i64 step = 0; step < kStepsPerChain && index.holds(slot); ++step, slot = index.link(slot, order)) {
      const auto is_same = [&](const Match& match) { return match.slot == slot; };
      if (index.token(index.after(slot)) < 0 || std::any_of(matches.begin() + first, matches.end(), is_same)) continue;
      i64 length = 0;
      for (i64 a = request.last(), b = slot;
           length < longest && request.token(a) >= 0 && request.token(a) == index.token(b); ++length)
        a = request.before(a), b = index.before(b);
      if (length >= shortest) matches.push_back({&index, slot, length, trust});
    }
  }
}

// A token that could join the tree, with the matches that go on through it.
struct Offer {
  i64 token, parent, depth;
  double chance, path_chance;
  std::vector<Match> matches;
};

inline std::vector<Offer> offers_after(const Offer& parent, i64 node, i64 longest) {
  struct Tally {
    double weight = 0, best = 0;
  };
  std::vector<Offer> offers;
  std::vector<Tally> tallies;
  double total = 0;
  for (const Match& match : parent.matches) {
    const i64 slot = match.index->after(match.slot), token = match.index->token(slot);
    if (token < 0) continue;
    const size_t at =
        std::find_if(offers.begin(), offers.end(), [&](const Offer& offer) { return offer.token == token; }) -
        offers.begin();
    if (at == offers.size()) offers.push_back({token, node, parent.depth + 1, 0, 0, {}}), tallies.emplace_back();
    offers[at].matches.push_back({match.index, slot, std::min(match.length + 1, longest), match.trust});
    const double weight = match.evidence() * match.evidence();
    tallies[at].weight += weight, total += weight;
    tallies[at].best = std::max(tallies[at].best, match.evidence());
  }
  for (size_t at = 0; at < offers.size(); ++at) {
    const double evidence = tallies[at].weight / tallies[at].best;
    offers[at].chance = tallies[at].weight / total * (evidence / (evidence + 3));
    offers[at].path_chance = parent.path_chance * offers[at].chance;
  }
  return offers;
}

struct Limits {
  i64 drafts, depth, is_chain, shortest, longest;
};

// The root, then the likeliest drafts. `shared` may be null.
inline std::vector<Offer> likeliest_tree(const Index& request, const Index* shared, const Limits& limits) {
  std::vector<Offer> offers{{request.token(request.last()), -1, 0, 1, 1, {}}};
  find_matches(request, request, 1, limits.shortest, limits.longest, offers[0].matches);
  if (shared) find_matches(request, *shared, 0.5, limits.shortest, limits.longest, offers[0].matches);
  std::priority_queue<std::pair<double, i64>> open;  // The negated place makes the earlier offer win a tie.
  std::vector<Offer> tree;
  for (open.push({1, 0}); !open.empty() && std::ssize(tree) <= std::max<i64>(limits.drafts, 0);) {
    tree.push_back(std::move(offers[-open.top().second]));
    open.pop();
    if (limits.is_chain) open = {};
    if (tree.back().depth >= limits.depth) continue;
    for (Offer& offer : offers_after(tree.back(), tree.size() - 1, limits.longest)) {
      if (offer.path_chance < kLeastChance) continue;
      open.push({offer.path_chance, -std::ssize(offers)});
      offers.push_back(std::move(offer));
    }
  }
  return tree;
}

}  // namespace ad::suffix
