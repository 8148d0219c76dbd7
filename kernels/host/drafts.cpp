// Makes each sequence's next tree from the drafter's proposal and its suffix index, and learns how often drafts are
// right.
#include <numeric>
#include <optional>
#include <span>
#include <utility>

#include "../cpu/suffix.h"
#include "rows.h"

namespace ad::host {
namespace {

// `runtime/spec_decode/acceptance.py`.
constexpr i64 kBinsPerKind = 9;
constexpr float kMaxCount = 96, kPriorRight = 2, kTallyDecay = 0.998;
constexpr float kLeastOffer = 0.03;  // A less likely draft never repays its row.
enum Kind { kFirstOfModel, kLaterOfModel, kSuffix, kModelAgainstSuffix, kSuffixAgainstModel, kBothAgree, kKinds };
struct Bin {
  float correction, count;
};
struct Tally {
  float num_right, num_claimed;
};

// Corrects a source's claims by how often its kind of draft is right, and then by how often like claims are.
class Calibration {
 public:
  explicit Calibration(Args& args) : tallies_(args, "tallies"), bins_(args, "bins") {
    require(tallies_.size() == kKinds && bins_.size() == kKinds * kBinsPerKind, "each kind of draft needs its rows");
  }

  // The acceptance probability of a draft whose parent is accepted. The draft keeps what `learn` will need.
  float estimate(Draft& draft, int source, Kind kind, float claim) const {
    draft.claims[source] = claim;
    draft.bins[source] = kind * kBinsPerKind + static_cast<int>(claim * (kBinsPerKind - 1));
    return std::clamp(scaled(claim, tallies_[kind]) + bins_[draft.bins[source]].correction, 0.001f, 0.995f);
  }

  void learn(const Draft& draft, bool was_right) const {
    for (int source = 0; source < 3; ++source) {
      if (draft.bins[source] < 0) continue;
      Tally& tally = tallies_[draft.bins[source] / kBinsPerKind];
      tally = {tally.num_right * kTallyDecay + was_right, tally.num_claimed * kTallyDecay + draft.claims[source]};
      Bin& bin = bins_[draft.bins[source]];
      bin.count = std::min(bin.count + 1, kMaxCount);
      bin.correction += (was_right - scaled(draft.claims[source], tally) - bin.correction) / bin.count;
    }
  }

 private:
  // A source that claims too little is left to the bins, since scaling up would pass 1.
  static float scaled(float claim, const Tally& tally) {
    return claim * std::min((tally.num_right + kPriorRight) / (tally.num_claimed + kPriorRight), 1.f);
  }

  Records<Tally, float> tallies_;
  Records<Bin, float> bins_;
};

// `_Settings` and `Findings` of `runtime/spec_decode/drafts.py`.
struct DraftSettings {
  i64 is_planned, has_drafter, exact_depth, named_rule_depth, most_suffix_drafts, shortest, longest;
};
struct Findings {
  float num_trees, num_right, num_not_finite, num_looked, num_with_drafts, expected_tokens, suffix_gain;
};

// Judges the drafts along the tokens that followed. One that was never verified teaches just as much.
void learn(std::span<const Draft> tree, std::span<const i64> tokens, const Calibration& calibration) {
  i64 parent = 0;
  for (const i64 token : tokens) {
    i64 right = -1;
    for (i64 node = 1; node < std::ssize(tree); ++node) {
      const Draft& draft = tree[node];
      if (draft.parent != parent) continue;
      if (draft.token == token && right < 0) right = node;
      calibration.learn(draft, draft.token == token);
    }
    if ((parent = right) < 0) return;
  }
}

void calibrate(std::vector<Draft>& tree, const Calibration& calibration) {
  struct Children {
    bool of_model = false, of_suffix = false, has_first = false;
    float total = 0;
  };
  std::vector<Children> children(tree.size());
  const auto drafts = std::span(tree).subspan(1);
  for (const Draft& draft : drafts) {
    children[draft.parent].of_model |= draft.model_prob >= 0;
    children[draft.parent].of_suffix |= draft.suffix_prob >= 0;
  }
  for (Draft& draft : drafts) {
    Children& siblings = children[draft.parent];
    const Kind rank = std::exchange(siblings.has_first, true) ? kLaterOfModel : kFirstOfModel;
    const float by_model = draft.model_prob < 0 ? 0 : calibration.estimate(draft, 0, rank, draft.model_prob);
    const float by_suffix = draft.suffix_prob < 0 ? 0 : calibration.estimate(draft, 1, kSuffix, draft.suffix_prob);
    draft.accept_prob = 1 - (1 - by_model) * (1 - by_suffix);
    if (siblings.of_model && siblings.of_suffix) {  // Whether the two agree says more than either does.
      const Kind kind = !by_suffix ? kModelAgainstSuffix : !by_model ? kSuffixAgainstModel : kBothAgree;
      draft.accept_prob = calibration.estimate(draft, 2, kind, draft.accept_prob);
    }
    draft.suffix_accept_prob = tree[draft.parent].suffix_accept_prob * by_suffix;
    siblings.total += draft.accept_prob;
  }
  for (Draft& draft : drafts)  // At most one of a node's children is right.
    draft.accept_prob *= tree[draft.parent].accept_prob / std::max(children[draft.parent].total, 1.f);
}

// A parent is at least as likely as its child, so it stays ahead of it.
void sort_likeliest_first(std::vector<Draft>& tree) {
  std::vector<i64> order(tree.size()), place(tree.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](i64 x, i64 y) { return tree[x].accept_prob > tree[y].accept_prob; });
  std::vector<Draft> sorted;
  for (const i64 node : order) {
    place[node] = sorted.size();
    sorted.push_back(tree[node]);
    if (node) sorted.back().parent = place[tree[node].parent];
  }
  tree = std::move(sorted);
}

// The trees that the drafter has proposed, if it ran.
struct Proposal {
  const Tensor *tokens, *parents, *scores;

  Proposal(Args& args, i64 batch)
      : tokens(args.optional("tokens", DType::i64, 2)),
        parents(args.optional("parents", DType::i64, 2)),
        scores(args.optional("scores", DType::f32, 2)) {
    if (!tokens) return;
    require(parents && scores, "a proposal needs its parents and scores");
    for (const Tensor* table : {tokens, parents, scores}) require_shape(*table, "a proposal", {batch, tokens->cols()});
  }

  bool is_finite(i64 b) const { return !std::isnan(scores->floats(b)[0]); }

  void add_to(std::vector<Draft>& tree, i64 b) const {
    for (i64 node = 1, size = used_length(*tokens, b); node < size; ++node) {
      const i64 parent = parents->ints(b)[node];
      require(parent >= 0 && parent < node, "a draft must follow its parent");
      const float prob = std::exp(std::min(scores->floats(b)[node] - (parent ? scores->floats(b)[parent] : 0), 0.f));
      tree.push_back({tokens->ints(b)[node], parent, tree[parent].depth + 1, std::isnan(prob) ? 0 : prob});
    }
  }
};

suffix::Index index_at(int32_t* cells, i64 rows) {
  constexpr i64 kColumns = 1 + 2 * suffix::kOrderCount;
  return suffix::Index({cells, DType::i32, 2, {rows, kColumns}, kColumns, nullptr}, "a suffix index");
}

// Under a named rule, they are a chain from the sequence's own text, whatever the load.
void add_suffix_drafts(std::vector<Draft>& tree, SequenceRow& row, const DraftSettings& settings, i64 max_depth) {
  const i64 full_depth = row.is_named ? settings.named_rule_depth : settings.exact_depth;
  const i64 depth = row.is_named ? full_depth : std::min(full_depth, max_depth);
  if (!depth) return;
  // The last token needs no draft, and the KV cache need not have room beyond it.
  const i64 room = row.max_length - 1 - row.length - (settings.is_planned ? 0 : std::ssize(tree) - 1);
  const i64 count = std::min(settings.most_suffix_drafts ? settings.most_suffix_drafts : full_depth, room);

  const suffix::Index index = index_at(row.index, row.index_rows);
  while (row.num_indexed < row.length) index.append(row.tokens[row.num_indexed++]);
  const auto pool = row.pool && !row.is_named ? std::optional(index_at(row.pool, row.pool_rows)) : std::nullopt;
  const auto found = suffix::likeliest_tree(index, pool ? &*pool : nullptr,
                                            {count, depth, row.is_named, settings.shortest, settings.longest});
  std::vector<i64> places{0};
  for (const suffix::Offer& offer : std::span(found).subspan(1)) {
    const i64 parent = places[offer.parent];
    const auto is_same = [&](const Draft& draft) { return draft.token == offer.token && draft.parent == parent; };
    places.push_back(std::find_if(tree.begin(), tree.end(), is_same) - tree.begin());
    if (places.back() == std::ssize(tree)) tree.push_back({offer.token, parent, offer.depth});
    tree[places.back()].suffix_prob = offer.chance;
  }
}

}  // namespace

// Unless `all_look` for suffix drafts, only the sequence at `probe` does, and those whose drafts have just been right.
AD_KERNEL(renew_drafts) {
  const Records<Plan> plans(args, "plans");
  const Proposal proposal(args, plans.size());
  const DraftSettings settings = Records<DraftSettings>(args, "settings")[0];
  const Calibration calibration(args);
  Findings& findings = Records<Findings, float>(args, "findings")[0] = {};
  const i64 max_depth = args.integer(), all_look = args.integer(), probe = args.integer();

  std::vector<Draft> tree;
  for (i64 b = 0; b < plans.size(); ++b) {
    Plan& plan = plans[b];
    SequenceRow& row = *plan.row;
    plan.num_offers = 0;
    if (!plan.is_current() || !plan.num_new || !row.drafts) continue;
    const std::span<const i64> new_tokens(row.tokens + row.length - plan.num_new, plan.num_new);
    if (row.first_draft >= 0 && row.is_monitored) {
      ++findings.num_trees;
      findings.num_right += row.first_draft == new_tokens[0];
    }
    learn({row.drafts, static_cast<size_t>(row.num_candidates)}, new_tokens, calibration);

    tree.assign(1, {new_tokens.back(), -1, 0});
    if (proposal.tokens && plan.draft_depth) {
      findings.num_not_finite += !proposal.is_finite(b);
      proposal.add_to(tree, b);
    }
    if (row.is_finished) continue;
    row.first_draft = tree.size() > 1 ? tree[1].token : -1;
    const bool may_pay = all_look || b == probe || plan.num_new > 1 || row.has_prediction;
    const bool looks_up = row.index && (row.is_named ? !settings.has_drafter : may_pay);
    if (looks_up) add_suffix_drafts(tree, row, settings, max_depth);
    require(std::ssize(tree) <= kMaxNodes, "a tree has too many nodes");

    const bool is_planned = settings.is_planned && !row.is_named;
    if (!row.is_named) calibrate(tree, calibration);
    if (is_planned) sort_likeliest_first(tree);
    std::copy(tree.begin(), tree.end(), row.drafts);
    row.num_candidates = tree.size();
    row.num_fixed = is_planned ? 0 : tree.size();
    row.fixed_depth = 0;
    for (const Draft& draft : tree) {
      if (!is_planned) row.fixed_depth = std::max(row.fixed_depth, draft.depth);
      (draft.model_prob < 0 && draft.depth ? findings.suffix_gain : findings.expected_tokens) += draft.accept_prob;
    }
    const auto is_offer = [&](const Draft& draft) { return is_planned && draft.accept_prob >= kLeastOffer; };
    plan.num_offers = row.num_offers = std::count_if(tree.begin() + 1, tree.end(), is_offer);
    plan.has_looked = is_planned && (looks_up || row.first_draft >= 0);
    findings.num_looked += plan.has_looked;
    findings.num_with_drafts += plan.num_offers || (is_planned && row.first_draft >= 0);
  }
}

// For the planner: the candidates of the sequences at `places`, in tables that start as zeros.
AD_KERNEL(describe_candidates) {
  const Records<Plan> plans(args, "plans");
  const Tensor &places = args.indices("places"), &accept_probs = args.matrix("accept_probs");
  const Tensor &suffix_probs = args.matrix("suffix_probs"), &depths = args.table("depths");
  const Tensor &from_drafter = args.table("from_drafter"), &fed_nodes = args.table("fed_nodes");
  for (const Tensor* table : {&accept_probs, &suffix_probs, &depths, &from_drafter})
    require_shape(*table, "a table of candidates", {places.rows(), accept_probs.cols()});
  require_shape(fed_nodes, "fed_nodes", {places.rows(), kMaxDepth});
  for (i64 at = 0; at < places.rows(); ++at) {
    const SequenceRow& row = *plans[*places.ints(at)].row;
    std::vector<bool> is_fed(row.num_candidates);
    for (i64 node = 1; node < row.num_candidates; ++node) {
      const Draft& draft = row.drafts[node];
      if (draft.model_prob >= 0 && !is_fed[draft.parent] && draft.depth <= kMaxDepth) {
        is_fed[draft.parent] = true;
        ++fed_nodes.ints(at)[draft.depth - 1];
      }
      if (node > std::min(row.num_offers, accept_probs.cols())) continue;
      accept_probs.floats(at)[node - 1] = draft.accept_prob;
      suffix_probs.floats(at)[node - 1] = draft.suffix_accept_prob;
      depths.ints(at)[node - 1] = draft.depth;
      from_drafter.ints(at)[node - 1] = draft.model_prob >= 0;
    }
  }
}

}  // namespace ad::host
