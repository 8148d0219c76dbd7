// Starts a step's plans from the sequences' rows, and turns the finished plans into the step graph's inputs.
#include "rows.h"

namespace ad::host {
namespace {

// The last step is still running. It gives at least one token if it has a tree, and its drafts may give more.
void follow(Plan& plan, const Plan& last, i64 place, bool drafter_reads_roots) {
  const SequenceRow& row = *plan.row;
  const bool was_read = last.draft_limit > 0;
  if (last.num_nodes) {
    plan.source = place;
    plan.start = plan.length++;
    plan.lead = std::min(last.num_nodes - 1, kMaxDepth);
    plan.num_nodes = plan.length < row.max_length && plan.length <= row.rope_longest ? 1 + last.most_drafts : 0;
    plan.tree_depth = last.draft_depth;
    plan.num_offers = 0;
    plan.draft_cached = was_read ? plan.start + drafter_reads_roots : -1;
  } else {
    plan.start = last.start + last.num_prefill;
    if (was_read || last.draft_backlog)
      plan.draft_cached = was_read ? plan.start : last.draft_cached + last.draft_backlog;
  }
  plan.is_ahead[kTarget] = true;
  plan.is_ahead[kDrafter] = was_read || last.draft_backlog;
}

i64 num_forbidden_stops(const Plan& plan) { return plan.length < plan.row->min_length ? plan.row->num_stops : 0; }
i64 history(const Plan& plan) { return plan.row->has_penalties && plan.num_nodes ? plan.length : 0; }

i64 num_listed(const Plan& plan) {
  return plan.row->num_biased + num_forbidden_stops(plan) + (history(plan) ? plan.length + plan.lead : 0);
}

struct Sizes {
  i64 rows, nodes, prompt_rows, tree_size, tree_depth, listed_tokens, biases, backlog, has_masks, follows;
};

}  // namespace

// Each plan gets all that is left of its prompt, and its whole tree.
AD_KERNEL(open_plans) {
  const Records<Plan> plans(args, "plans");
  const Tensor& addresses = args.indices("addresses");
  const Records<Plan> running(args, "running");
  const i64 max_nodes = args.integer(), drafter_reads_roots = args.integer();
  require(args.integer() == sizeof(SequenceRow) && args.integer() == sizeof(Draft),
          "the native library is older than the sources: build it again");
  require_shape(addresses, "addresses", {plans.size()});
  for (i64 b = 0; b < plans.size(); ++b) {
    SequenceRow& row = *reinterpret_cast<SequenceRow*>(*addresses.ints(b));
    Plan& plan = plans[b] = {};
    plan.row = &row, plan.epoch = row.epoch, plan.seat = row.seat;
    plan.length = row.length, plan.num_generated = row.length - row.prompt_length, plan.max_length = row.max_length;
    plan.num_ranked = row.num_ranked, plan.is_named = row.is_named, plan.is_watched = row.is_watched;
    plan.start = row.num_cached[kTarget], plan.source = -1;
    plan.num_nodes = std::max<i64>(row.num_fixed, 1), plan.tree_depth = row.fixed_depth;
    plan.num_offers = row.num_offers;
    std::copy_n(row.num_slots, 2, plan.num_slots);
    plan.read_limit = row.read_limit, plan.draft_cached = row.num_cached[kDrafter];
    plan.token_limit = kNoLimit;
    if (row.place < running.size() && running[row.place].row == &row && running[row.place].is_current())
      follow(plan, running[row.place], row.place, drafter_reads_roots);
    row.reach = plan.is_ahead[kTarget] ? plan.start + plan.lead : 0;
    plan.num_nodes = std::min(plan.num_nodes, max_nodes);
    plan.num_prefill = plan.length - 1 - plan.start;
    plan.is_prefilling = plan.num_prefill > 0 || !row.has_run;
  }
}

AD_KERNEL(size_inputs) {
  const Records<Plan> plans(args, "plans");
  Sizes& sizes = Records<Sizes>(args, "sizes")[0] = {};
  sizes.tree_size = sizes.tree_depth = 1;
  for (i64 b = 0; b < plans.size(); ++b) {
    const Plan& plan = plans[b];
    sizes.rows += plan.num_prefill + plan.num_nodes;
    sizes.nodes += plan.num_nodes;
    sizes.prompt_rows += plan.num_scored;
    sizes.tree_size = std::max(sizes.tree_size, plan.num_nodes);
    if (history(plan)) sizes.tree_depth = std::max(sizes.tree_depth, std::min(plan.num_nodes - 1, kMaxDepth));
    sizes.listed_tokens += num_listed(plan);
    sizes.biases += plan.row->num_biased;
    sizes.backlog += plan.draft_backlog;
    sizes.has_masks |= plan.row->has_grammar && plan.num_nodes;
    sizes.follows |= plan.source >= 0;
  }
}

// The inputs must have the sizes that `size_inputs` gave. The rows of a sequence that follows on are left as padding.
AD_KERNEL(fill_inputs) {
  const Records<Plan> plans(args, "plans");
  const float min_score = args.real();
  const Records<Follow> follows(args, "follows");
  const TreeInputs step(args);
  const Records<Factors, float> factors(args, "factors");
  const Tensor &asd_limits = args.matrix("asd_limits"), &draft_limits = args.matrix("draft_limits");
  float* biases = args.vector("biases").floats();
  i64 *prompt_tokens = args.indices("prompt_tokens").ints(), *backlog = args.indices("draft_backlog").ints();
  for (const Tensor* table : {&step.parents, &step.node_paths})
    std::fill_n(table->ints(), table->rows() * table->cols(), -1);

  i64 first_row = 0, first_node = 0, first_id = 0, first_bias = 0, scored = step.nodes.size();
  for (i64 b = 0; b < plans.size(); ++b) {
    const Plan& plan = plans[b];
    SequenceRow& row = *plan.row;
    const bool follows_on = plan.source >= 0;
    row.place = b;
    step.spans[b] = {first_row, plan.num_prefill + plan.num_nodes, plan.start, plan.length - 1};
    for (i64 at = 0; at < plan.num_prefill; ++at)
      step.write_token(first_row + at, row.tokens[plan.start + at], plan.start + at, row.rope_shortest);
    for (i64 position = plan.first_scored; position < plan.first_scored + plan.num_scored; ++position, ++scored) {
      *step.logit_rows.ints(scored) = first_row + position - plan.start;
      *step.logprob_counts.ints(scored) = row.num_prompt_ranked;
      *prompt_tokens++ = row.tokens[position + 1];
    }

    const i64 stops = num_forbidden_stops(plan);
    step.settings[b] = {row.seed,       row.sample, row.rule, row.top_k,      plan.length, row.prompt_length,
                        row.min_length, first_bias, first_id, row.num_biased, stops,       history(plan)};
    factors[b] = row.factors;
    std::copy_n(row.asd_limits, 3, asd_limits.floats(b));
    std::copy_n(row.biases, row.num_biased, biases + first_bias);
    i64* listed = std::copy_n(row.listed_tokens, row.num_biased + stops, step.token_lists.ints(first_id));
    listed = std::copy_n(row.tokens, history(plan) ? row.length : 0, listed);
    first_id += num_listed(plan), first_bias += row.num_biased;
    std::fill(listed, step.token_lists.ints(first_id), 0);

    const Follow tree = {plan.source,     plan.num_nodes - 1, first_node,
                         row.has_grammar, row.num_ranked,     row.rope_shortest};
    follows[b] = tree;
    for (i64 node = 0; node < plan.num_nodes; ++node) {
      if (follows_on) {
        step.write_token(first_row + node, 0, 0, 0);
        step.nodes[first_node + node] = {-1, 0, 0};
        *step.logit_rows.ints(first_node + node) = *step.logprob_counts.ints(first_node + node) = 0;
      } else if (node) {
        step.write_node(b, tree, node, row.drafts[node].token, row.drafts[node].parent);
      } else {
        step.write_node(b, tree, 0, row.tokens[row.length - 1], -1);
      }
    }
    first_row += plan.num_prefill + plan.num_nodes, first_node += plan.num_nodes;

    const i64 num_read = plan.draft_limit || plan.draft_backlog ? plan.draft_cached : 0;
    const i64 next_token = follows_on ? 0 : row.tokens[plan.start + plan.num_prefill];
    // The last token needs no draft.
    step.draft_plans[b] = {num_read,         plan.draft_depth, row.max_length - 1,
                           plan.draft_limit, next_token,       plan.draft_backlog};
    draft_limits.floats(b)[0] = plan.draft_depth && !row.is_named ? min_score : -INFINITY;
    draft_limits.floats(b)[1] = plan.is_chain;
    backlog = std::copy_n(row.tokens + num_read, plan.draft_backlog, backlog);
  }
}

}  // namespace ad::host
