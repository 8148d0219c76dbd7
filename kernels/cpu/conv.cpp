// The short depthwise convolution of hybrid models, over sequences and trees.
#include "activation.h"
#include "operand.h"
#include "state_slots.h"

namespace ad {
namespace {

constexpr i64 kMaxTaps = 64;

// Appends `count` inputs to a sequence's history of `length` tokens. `old` may be its own slot, or null for zeros.
template <class Input>
void append(const StateSlots& cache, i64 b, const float* old, i64 length, i64 count, const Input& input) {
  const i64 kept = cache.states.shape[1], channels = cache.states.shape[2];
  const auto write_after = [&](i64 appended, float* history) {
    for (i64 tap = 0; tap < kept; ++tap) {
      const i64 at = appended - kept + tap;
      if (at < 0 && !old)
        std::fill_n(history + tap * channels, channels, 0.f);
      else
        std::copy_n(at < 0 ? old + (kept + at) * channels : input(at), channels, history + tap * channels);
    }
  };
  for (i64 appended = 1; appended <= count; ++appended)
    if (float* checkpoint = cache.checkpoint(b, length + appended)) write_after(appended, checkpoint);
  if (count > 0) write_after(count, cache.own_slot(b));
}

// The inputs that a row is convolved with, oldest first. Null stands for zeros.
void find_taps(const StateSlots& cache, const Tensor& x, i64 b, i64 index, const float** taps) {
  const Span span = cache.spans[b];
  const float* history = cache.source(b);
  const i64 kept = cache.states.shape[1], first_new = std::min(span.first_index, span.tree_start + 1);
  for (i64 tap = kept; tap >= 0; --tap) {
    if (index >= span.first_index)
      taps[tap] = x.floats(span.row_of(index));
    else if (index >= first_new)
      taps[tap] = cache.draft(b, index - span.tree_start);
    else
      taps[tap] = history ? history + (kept + index - first_new) * x.cols() : nullptr;
    index = index > span.tree_start ? span.tree_start + cache.trees.ints(b)[index - span.tree_start] : index - 1;
  }
}

}  // namespace

AD_KERNEL(cached_conv) {
  const Tensor &x = args.matrix("x"), &weight = args.matrix("weight");
  const i64 channels = x.cols(), num_taps = weight.rows();
  const float* bias = args.optional_vector("bias", channels);
  const Activation kind = activation_named(args.text());
  const StateSlots cache = StateSlots::of_pass(args);
  require(num_taps >= 2 && num_taps <= kMaxTaps, "weight must have 2 to 64 taps");
  require_shape(x, "x", {cache.spans.rows(), weight.cols()});
  require_shape(cache.states, "states", {-1, num_taps - 1, channels});
  require_shape(cache.drafts, "drafts", {-1, channels});
  const Tensor& out = args.output().resize(DType::f32, x.rows(), channels);

  std::vector<i64> sequence_of;
  for (i64 b = 0; b < cache.spans.size(); ++b) sequence_of.insert(sequence_of.end(), cache.spans[b].rows, b);
  parallel_for(x.rows(), x.rows() * channels * num_taps, [&](i64 row) {
    const i64 b = sequence_of[row];
    const Span span = cache.spans[b];
    const i64 index = span.first_index + row - span.first_row;
    const float* taps[kMaxTaps];
    find_taps(cache, x, b, index, taps);
    for (i64 i = 0; i < channels; i += kLanes) {
      const i64 left = channels - i;
      Vec total = bias ? load(bias + i, left) : Vec{};
      for (i64 tap = 0; tap < num_taps; ++tap)
        total = fma(taps[tap] ? load(taps[tap] + i, left) : Vec{}, load(weight.floats(tap) + i, left), total);
      store(out.floats(row) + i, activate(total, kind), left);
    }
    if (index > span.tree_start) std::copy_n(x.floats(row), channels, cache.draft(b, index - span.tree_start));
  });
  parallel_for(cache.spans.size(), cache.spans.size() * channels * num_taps, [&](i64 b) {
    const Span span = cache.spans[b];
    const auto input = [&](i64 at) { return x.floats(span.first_row + at); };
    if (span.rows) append(cache, b, cache.source(b), span.first_index, committed_rows(span), input);
  });
}

AD_KERNEL(commit_conv) {
  const StateSlots cache = StateSlots::of_commit(args);
  require_shape(cache.states, "states", {-1, -1, cache.drafts.cols()});
  for (i64 b = 0; b < cache.spans.size(); ++b) {
    const auto input = [&](i64 at) { return cache.draft(b, cache.trees.ints(b)[at + 1]); };
    if (const i64 accepted = used_length(cache.trees, b) - 1; accepted > 0)
      append(cache, b, cache.own_slot(b), cache.spans[b].tree_start + 1, accepted, input);
  }
}

}  // namespace ad
