// The rows of a step's inputs that the host and `follow_on` both write. `core/step_inputs.py` names their columns.
#pragma once

#include "sampling.h"
#include "spans.h"

namespace ad {

struct DraftRow {
  i64 num_cached, depth, max_draft_end, max_draft_seq_len, next_token, num_backlog;
};

struct Follow {
  i64 source, most_drafts, first_node, has_mask, num_ranked, rope_length;
};

// The inputs that have a row for each token, tree node or sequence, in the order of `FOLLOWED_INPUTS`.
struct TreeInputs {
  const Tensor &tokens, &positions, &rope_lengths;
  Records<Span> spans;
  const Tensor &parents, &logit_rows, &logprob_counts;
  Records<Row> nodes;
  const Tensor& node_paths;
  Records<Settings> settings;
  const Tensor& token_lists;
  Records<DraftRow> draft_plans;

  explicit TreeInputs(Args& args)
      : tokens(args.indices("tokens")),
        positions(args.indices("positions")),
        rope_lengths(args.indices("rope_lengths")),
        spans(args, "spans"),
        parents(args.table("parents")),
        logit_rows(args.indices("logit_rows")),
        logprob_counts(args.indices("logprob_counts")),
        nodes(args, "nodes"),
        node_paths(args.table("node_paths")),
        settings(args, "settings"),
        token_lists(args.indices("token_lists")),
        draft_plans(args, "draft_plans") {
    require_shape(positions, "positions", {tokens.rows()});
    require_shape(rope_lengths, "rope_lengths", {tokens.rows()});
    require_shape(parents, "parents", {spans.size(), -1});
    require_shape(logprob_counts, "logprob_counts", {logit_rows.rows()});
    require_shape(node_paths, "node_paths", {nodes.size(), -1});
    require(logit_rows.rows() >= nodes.size(), "logit_rows needs one row per node");
  }

  void write_token(i64 row, i64 token, i64 position, i64 rope_length) const {
    require(row >= 0 && row < tokens.rows(), "a span lies outside the step's rows");
    *tokens.ints(row) = token, *positions.ints(row) = position, *rope_lengths.ints(row) = rope_length;
  }

  // Writes a node of sequence b's tree, after its parent. The sequence's span and settings must be final.
  void write_node(i64 b, const Follow& tree, i64 node, i64 token, i64 parent) const {
    require(node < parents.cols() && (node ? parent >= 0 && parent < node : parent == -1), "a tree is not well formed");
    const Span& span = spans[b];
    const i64 at = tree.first_node + node, above = node ? tree.first_node + parent : -1;
    const i64 depth = node ? nodes[above].depth + 1 : 0, row = span.row_of(span.tree_start + node);
    write_token(row, token, span.tree_start + depth, tree.rope_length);
    nodes[at] = {b, depth, depth, tree.has_mask ? at : -1, above, token, 1};
    for (i64 ancestor = above, reach = 2; ancestor >= 0; ancestor = nodes[ancestor].parent, ++reach)
      nodes[ancestor].reach = std::max(nodes[ancestor].reach, reach);
    parents.ints(b)[node] = parent;
    *logit_rows.ints(at) = row, *logprob_counts.ints(at) = tree.num_ranked;
    if (!node || !settings[b].history) return;
    require(depth <= node_paths.cols(), "node_paths is too narrow");
    std::copy_n(node_paths.ints(above), depth - 1, node_paths.ints(at));
    node_paths.ints(at)[depth - 1] = token;
  }
};

}  // namespace ad
