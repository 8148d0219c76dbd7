// What the engine's step keeps of a sequence, and plans for it. The Python classes of the same names explain each
// field.
#pragma once

#include "../cpu/step_inputs.h"

namespace ad::host {

constexpr i64 kMaxDepth = 32, kMaxNodes = 512, kNoLimit = INT64_MAX;
enum Model { kTarget, kDrafter };

// `DRAFT` of `runtime/row.py`.
struct Draft {
  i64 token, parent, depth;
  float model_prob = -1, suffix_prob = -1;
  float accept_prob = 1, suffix_accept_prob = 1;
  float claims[3] = {};
  int32_t bins[3] = {-1, -1, -1};
};

// `runtime/row.py`.
struct SequenceRow {
  i64* tokens;
  i64 length, prompt_length, max_length, rope_shortest, rope_longest, epoch, place, has_run, is_finished;

  i64 seed, sample, rule, top_k, min_length;
  const i64* listed_tokens;
  const float* biases;
  i64 num_biased, num_stops, has_penalties, num_ranked, num_prompt_ranked, has_grammar, is_named, is_watched,
      has_more_outputs, streams;
  Factors factors;
  float asd_limits[4];

  i64 seat, num_cached[2], num_slots[2], next_event[2], reach;

  Draft* drafts;
  i64 num_candidates, num_offers, num_fixed, fixed_depth, first_draft, read_limit, is_monitored, has_prediction;
  int32_t *index, *pool;
  i64 index_rows, pool_rows, num_indexed;

  i64 steps, drafted, accepted, deepest, drafted_per_position[kMaxDepth], accepted_per_position[kMaxDepth];
  double first_token_at, last_token_at;
};

// The columns of `Batch` in `runtime/batch.py`.
struct Plan {
  SequenceRow* row;
  i64 epoch, seat, length, num_generated, max_length, num_ranked, is_named, is_watched;
  i64 is_prefilling, start, lead, source, num_prefill, num_nodes, tree_depth, num_offers, first_scored, num_scored;
  i64 num_slots[2], is_ahead[2];
  i64 read_limit, draft_cached, draft_backlog, draft_limit, draft_depth, is_chain, most_drafts;
  i64 token_limit, first_node, num_new, ending, only_streams, has_event, has_looked;

  // Whether the sequence has been running ever since the plan was made.
  bool is_current() const { return row->epoch == epoch; }
};

enum Ending : i64 { kGoesOn, kEnds, kNotFinite };

}  // namespace ad::host
