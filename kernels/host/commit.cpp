// Gives each sequence the tokens that a step has accepted, and says which sequences need more than that.
#include "rows.h"

namespace ad::host {
namespace {

bool is_stop_token(const SequenceRow& row, i64 token) {
  const i64* stops = row.listed_tokens + row.num_biased;
  return std::find(stops, stops + row.num_stops, token) != stops + row.num_stops;
}

// Up to the first token that ends the sequence. Nodes beyond its RoPE range were run with the wrong frequencies.
void append(Plan& plan, const i64* tokens, i64 count) {
  SequenceRow& row = *plan.row;
  while (plan.num_new < count && !plan.ending && row.length <= row.rope_longest) {
    const i64 token = tokens[plan.num_new];
    if (token < 0) {
      plan.ending = kNotFinite;
      return;
    }
    require(row.length < row.max_length, "a sequence is longer than its limit");
    row.tokens[row.length++] = token;
    ++plan.num_new;
    if (row.length == row.max_length || is_stop_token(row, token) || plan.num_new == plan.token_limit)
      plan.ending = kEnds;
  }
}

void count_drafts(SequenceRow& row, i64 num_nodes, i64 depth, i64 num_accepted) {
  ++row.steps;
  row.drafted += num_nodes - 1;
  row.accepted += num_accepted;
  depth = std::min(depth, kMaxDepth);
  row.deepest = std::max(row.deepest, depth);
  for (i64 at = 0; at < depth; ++at) {
    ++row.drafted_per_position[at];
    row.accepted_per_position[at] += at < num_accepted;
  }
}

struct Totals {
  i64 prefilled, generated, gaps;
};

}  // namespace

// `gaps` gets the seconds since its last tokens of each sequence that has had any.
AD_KERNEL(commit_tokens) {
  const Records<Plan> plans(args, "plans");
  const Records<Row> nodes(args, "nodes");
  const Tensor &paths = args.table("paths"), &tokens = args.table("tokens"), &gaps = args.vector("gaps");
  Totals& totals = Records<Totals>(args, "totals")[0] = {};
  const i64 drafter_reads_roots = args.integer();
  const double now = args.integer() * 1e-9;
  require_shape(paths, "paths", {plans.size(), -1});
  require_shape(tokens, "tokens", {plans.size(), paths.cols()});
  require_shape(gaps, "gaps", {plans.size()});

  for (i64 b = 0, first_node = 0; b < plans.size(); first_node += plans[b++].num_nodes) {
    Plan& plan = plans[b];
    SequenceRow& row = *plan.row;
    plan.first_node = first_node;
    if (!plan.is_current()) continue;
    const i64 num_verified = plan.num_nodes ? used_length(paths, b) : 0, length_after = row.length + num_verified;
    append(plan, tokens.ints(b), num_verified);
    totals.prefilled += plan.num_prefill;
    totals.generated += plan.num_new;
    if (plan.num_new) {
      if (row.steps)
        *gaps.floats(totals.gaps++) = now - row.last_token_at;
      else
        row.first_token_at = now;
      row.last_token_at = now;
      count_drafts(row, plan.num_nodes, nodes[first_node].reach - 1, std::min(plan.num_new, num_verified - 1));
    }

    // The entries of rejected drafts lie beyond, where the next step overwrites them.
    row.num_cached[kTarget] += plan.num_prefill + plan.num_new;
    // A head cannot read the new root, whose hidden state the target has yet to compute.
    if (length_after < plan.draft_limit)
      row.num_cached[kDrafter] = row.num_cached[kTarget] + (plan.num_nodes && drafter_reads_roots);
    else
      row.num_cached[kDrafter] += plan.draft_backlog;

    plan.has_event = plan.ending || row.has_more_outputs || row.length > row.rope_longest ||
                     (plan.num_new && row.steps == 1) || row.num_cached[kTarget] >= row.next_event[kTarget] ||
                     row.num_cached[kDrafter] >= row.next_event[kDrafter];
    plan.only_streams = plan.num_new && row.streams && !plan.has_event;
  }
}

}  // namespace ad::host
