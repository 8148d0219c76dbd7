// Completes a step's inputs from the results of the step before it. `kernels/ops/follow_on.py` describes that.
#include <numeric>
#include <vector>

#include "step_inputs.h"

namespace ad {
namespace {

// The root and the `count` likeliest drafts of one proposed tree, in their order there.
std::vector<i64> likeliest(const Tensor& drafts, const Tensor& scores, i64 source, i64 count) {
  std::vector<i64> kept(
      std::find_if(drafts.ints(source) + 1, drafts.ints(source) + drafts.cols(), [](i64 token) { return token < 0; }) -
      drafts.ints(source));
  std::iota(kept.begin(), kept.end(), 0);
  const auto score = [&](i64 node) { return std::fmax(scores.floats(source)[node], -INFINITY); };
  std::stable_sort(kept.begin() + 1, kept.end(), [&](i64 x, i64 y) { return score(x) > score(y); });
  kept.resize(std::min<i64>(1 + count, kept.size()));
  std::sort(kept.begin(), kept.end());
  return kept;
}

}  // namespace

AD_KERNEL(follow_on) {
  const TreeInputs step(args);
  const Records<Follow> follows(args, "follows");
  const Tensor& new_tokens = args.table("new_tokens");
  const Tensor *drafts = args.optional("drafts", DType::i64, 2),
               *parents = args.optional("draft_parents", DType::i64, 2);
  const Tensor* scores = args.optional("scores", DType::f32, 2);
  require(follows.size() == step.spans.size() && new_tokens.cols() > 0, "follows needs one row per span");
  if (drafts) {
    require(parents && scores && drafts->cols() > 0, "drafts need their parents and scores");
    for (const Tensor* table : {drafts, parents, scores})
      require_shape(*table, "a proposal", {new_tokens.rows(), drafts->cols()});
  }

  i64 unused = 0;  // The rows that earlier trees have left empty.
  for (i64 b = 0; b < follows.size(); ++b) {
    Follow follow = follows[b];
    Span& span = step.spans[b];
    span.first_row -= unused;
    if (follow.source < 0) continue;
    require(follow.source < new_tokens.rows() && follow.most_drafts >= 0, "a row of follows is out of range");
    const i64 num_new = std::max<i64>(used_length(new_tokens, follow.source), 1), more = num_new - 1;
    const auto new_token = [&](i64 at) { return std::max<i64>(new_tokens.ints(follow.source)[at], 0); };

    Settings& settings = step.settings[b];
    settings.length += more;
    if (settings.history) {
      const i64 first = settings.first_id + settings.biased + settings.stops + settings.history - 1;
      require(first >= 0 && first + num_new <= step.token_lists.rows(), "token_lists has no room for the new tokens");
      for (i64 at = 0; at < num_new; ++at) *step.token_lists.ints(first + at) = new_token(at);
      settings.history += more;
    }
    DraftRow& plan = step.draft_plans[b];
    plan.num_cached += plan.max_draft_seq_len ? more : 0;
    plan.next_token = new_token(more);

    const auto kept = drafts ? likeliest(*drafts, *scores, follow.source, follow.most_drafts) : std::vector<i64>{0};
    span = {span.first_row, std::ssize(kept), span.first_index + more, span.tree_start + more};
    follow.first_node -= unused;
    step.write_node(b, follow, 0, new_token(more), -1);
    for (i64 node = 1; node < span.rows; ++node) {
      const i64 parent = std::find(kept.begin(), kept.end(), parents->ints(follow.source)[kept[node]]) - kept.begin();
      step.write_node(b, follow, node, drafts->ints(follow.source)[kept[node]], parent);
    }
    unused += 1 + follow.most_drafts - span.rows;
  }
}

}  // namespace ad
