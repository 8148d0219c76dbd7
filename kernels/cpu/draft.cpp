// The passes that start a draft.
#include <numeric>

#include "pass_inputs.h"

namespace ad {

AD_KERNEL(begin_draft) {
  const Tensor& tokens = args.indices("tokens");
  const Spans spans(args.table("spans"));
  const Tensor &paths = args.table("paths"), &new_tokens = args.table("new_tokens"), &plans = args.table("plans"),
               &backlog = args.indices("backlog");
  const i64 vocab_size = args.integer(), max_depth = args.integer(), shift = args.integer() != 0, batch = spans.size();
  require(tokens.rows() == spans.rows(), "tokens needs the rows that spans describes");
  require_shape(paths, "paths", {batch, -1});
  require_shape(new_tokens, "new_tokens", {batch, paths.cols()});
  require_shape(plans, "plans", {batch, 6});
  const Tensor& roots = args.output().resize(DType::i64, batch).fill<i64>(-1);
  const Tensor& depths = args.output().resize(DType::i64, batch).fill<i64>(0);

  PassInputs pass;
  const auto embeddable = [&](i64 token) { return token >= 0 && token < vocab_size ? token : 0; };
  for (i64 b = 0, unread = 0; b < batch; ++b) {
    const Span span = spans[b];
    const i64* plan = plans.ints(b);
    const i64 accepted = path_length(paths, b, span), missed = plan[5], limit = std::min(plan[2], plan[3]);
    require(missed >= 0 && missed <= backlog.rows() - unread &&
                (!missed || (!shift && plan[0] >= 0 && plan[0] <= span.first_index - missed)),
            "a backlog must lie before its span, and suits only a drafter that reads no states");
    const i64 first = shift ? span.first_index : plan[0] + missed;
    // The request's tokens, from the span's start: its rows up to the old root, then the new ones.
    const i64 known = accepted ? span.tree_start + 1 : span.end(), length = known + accepted;
    const i64 end = accepted ? length - shift : length;
    if (accepted) {
      *roots.ints(b) = new_tokens.ints(b)[accepted - 1];
      *depths.ints(b) = std::max<i64>(std::min({plan[1], max_depth, limit - length}), 0);
    }
    pass.open_span(first - missed, end - (*depths.ints(b) > 0));
    for (i64 index = first - missed; index < first; ++index)
      pass.add(embeddable(*backlog.ints(unread++)), index, span.first_row);
    if (length >= plan[3]) continue;
    require(first >= span.first_index && first <= known && known > span.first_index - !accepted,
            "the drafter's cache must end within the span");
    for (i64 index = first; index < end; ++index) {
      const i64 at = index + shift;
      const i64 token = at < known    ? *tokens.ints(span.row_of(at))
                        : at < length ? new_tokens.ints(b)[at - known]
                                      : plan[4];
      const i64 depth = std::min(index - span.tree_start, accepted - 1);
      pass.add(embeddable(token), index, span.row_of(index < known ? index : span.tree_start + paths.ints(b)[depth]));
    }
  }
  pass.write_to(args);
}

AD_KERNEL(begin_block) {
  const Tensor &roots = args.indices("roots"), &depths = args.indices("depths");
  const Spans spans(args.table("spans"));
  const i64 vocab_size = args.integer(), mask_token = args.integer(), size = args.integer(),
            first_draft = args.integer();
  require(roots.rows() == spans.size() && depths.rows() == spans.size(), "roots and depths need one entry per span");
  require(first_draft >= 0 && first_draft < size && size <= 1024,
          "first_draft must lie within a block of at most 1024");
  PassInputs pass;
  for (i64 b = 0; b < spans.size(); ++b) {
    const i64 start = spans[b].end(), root = *roots.ints(b);
    pass.open_span(start, start + first_draft);
    for (i64 slot = 0; *depths.ints(b) > 0 && slot < size; ++slot)
      pass.add(slot ? mask_token : root >= 0 && root < vocab_size ? root : 0, start + slot, b);
  }
  pass.write_to(args);
}

AD_KERNEL(append_masks) {
  const Tensor &tokens = args.indices("tokens"), &positions = args.indices("positions");
  const Spans spans(args.table("spans"));
  const Tensor& sources = args.indices("sources");
  const i64 count = args.integer();
  require(tokens.rows() == spans.rows() && positions.rows() == spans.rows() && sources.rows() == spans.rows(),
          "tokens, positions and sources need the rows that spans describes");
  require(count >= 0 && count < 1024, "count must be from 0 to 1023");
  PassInputs pass;
  for (i64 b = 0; b < spans.size(); ++b) {
    const Span span = spans[b];
    const i64 last = span.first_row + span.rows - 1;
    pass.open_span(span.first_index, span.tree_start);
    for (i64 row = span.first_row; row <= last; ++row)
      pass.add(*tokens.ints(row), *positions.ints(row), *sources.ints(row));
    for (i64 slot = 1; span.nodes() > 0 && slot <= count; ++slot)
      pass.add(-1, *positions.ints(last) + slot, *sources.ints(last));
  }
  pass.write_to(args);
  const Tensor& parents = args.output().resize(DType::i64, spans.size(), 1 + count);
  for (i64 b = 0; b < spans.size(); ++b) std::iota(parents.ints(b), parents.ints(b) + 1 + count, i64{-1});
}

}  // namespace ad
