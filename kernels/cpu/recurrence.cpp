// The linear recurrence of hybrid models. A task takes one tile of one sequence's state through all of that sequence's
// rows, so the tile stays in the first-level cache, and is read from memory once.
#include "pool.h"
#include "recurrence_tile.h"
#include "state_slots.h"

namespace ad {
namespace {

// One token's operands, for all heads. Only a token whose result is wanted has `q` and `out`.
struct Token {
  const float *k, *v, *decay, *beta, *q = nullptr;
  float* out = nullptr;
};

// One update of a tile. `from` and `to` are levels of the task's scratch tiles, or one of the sequence's slots.
struct Visit {
  static constexpr i64 kSource = -2, kOwn = -1;
  Token token;
  i64 from, to;
  float* checkpoint = nullptr;
};

struct Walk {
  std::vector<Visit> visits;
  i64 levels = 0;
};

class Recurrence {
 public:
  Recurrence(const StateSlots& cache, const Tensor* rates, i64 heads, i64 key_heads, i64 value_width, i64 decay_width,
             bool has_beta)
      : cache_(cache), rates_(rates), heads_(heads), key_heads_(key_heads), decay_width_(decay_width) {
    require(key_heads > 0 && heads > 0 && heads % key_heads == 0 && value_width > 0 && value_width % heads == 0,
            "key_heads must divide heads, and heads the width of v");
    value_dim_ = value_width / heads;
    require_shape(cache.states, "states", {-1, heads * ceil_div(value_dim_, kStateTile), -1, kStateTile});
    key_dim_ = cache.states.shape[2];
    beta_width_ = has_beta ? heads : 0;
    decay_ = rates ? Decay::by_value : decay_width == heads ? Decay::by_head : Decay::by_key;
    require(rates ? decay_width == value_width && !has_beta : decay_width == heads || decay_width == heads * key_dim_,
            "decay needs a factor for each head or key dimension; or, with rates and no beta, for each value");
    if (rates) require_shape(*rates, "rates", {heads * key_dim_, value_dim_});
    require_shape(cache.drafts, "drafts", {-1, key_width() + value_width + decay_width + beta_width_});
  }

  i64 key_width() const { return key_heads_ * key_dim_; }

  Token draft(i64 b, i64 node) const {
    const float *k = cache_.draft(b, node), *v = k + key_width(), *decay = v + heads_ * value_dim_;
    return {k, v, decay, beta_width_ ? decay + decay_width_ : nullptr};
  }

  void save_draft(i64 b, i64 node, const Token& token) const {
    float* to = std::copy_n(token.k, key_width(), cache_.draft(b, node));
    to = std::copy_n(token.v, heads_ * value_dim_, to);
    to = std::copy_n(token.decay, decay_width_, to);
    std::copy_n(token.beta, beta_width_, to);
  }

  // Runs each sequence's walk on every tile of its state.
  void run(const std::vector<Walk>& walks) const {
    std::vector<i64> busy;
    i64 visits = 0;
    for (i64 b = 0; b < cache_.spans.size(); ++b) {
      if (!walks[b].visits.empty()) busy.push_back(b);
      visits += walks[b].visits.size();
    }
    const i64 count = busy.size();
    // Tasks go by tile first, so that every thread gets its share of a long prompt.
    parallel_for(count * cache_.states.shape[1], visits * cache_.states.row_stride * 3, [&](i64 task) {
      const i64 b = busy[task % count], next = std::min(task + 1, count * cache_.states.shape[1] - 1);
      const float* upcoming = cache_.own_slot(busy[next % count]) + next / count * tile_size();
      run_tile(walks[b], b, task / count, upcoming);
    });
  }

 private:
  i64 tile_size() const { return key_dim_ * kStateTile; }

  void run_tile(const Walk& walk, i64 b, i64 tile, const float* upcoming) const {
    static thread_local Scratch scratch;
    float* levels = scratch.reserve<float>(walk.levels * tile_size());
    const i64 offset = tile * tile_size();
    float* own_tile = cache_.own_slot(b) + offset;
    const auto place = [&](i64 level) { return level < 0 ? own_tile : levels + level * tile_size(); };
    for (const Visit& visit : walk.visits) {
      const float* from = place(visit.from);
      if (visit.from == Visit::kSource) {
        if (const float* source = cache_.source(b))
          from = source + offset;
        else
          std::fill_n(own_tile, tile_size(), 0.f);
      }
      advance(from, place(visit.to), step_of(visit.token, tile, &visit == &walk.visits.back() ? upcoming : from));
      if (visit.checkpoint) std::copy_n(own_tile, tile_size(), visit.checkpoint + offset);
    }
  }

  TileStep step_of(const Token& token, i64 tile, const float* upcoming) const {
    const i64 tiles = ceil_div(value_dim_, kStateTile), head = tile / tiles, column = tile % tiles * kStateTile;
    const i64 key = head / (heads_ / key_heads_) * key_dim_, value = head * value_dim_ + column;
    return {.q = token.q ? token.q + key : nullptr,
            .k = token.k + key,
            .v = token.v + value,
            .decay = token.decay + (rates_ ? value : head * (decay_width_ / heads_)),
            .beta = token.beta ? token.beta + head : nullptr,
            .rates = rates_ ? rates_->floats(head * key_dim_) + column : nullptr,
            .out = token.q ? token.out + value : nullptr,
            .key_dim = key_dim_,
            .value_dim = value_dim_,
            .columns = value_dim_ - column,
            .upcoming = upcoming};
  }

  void advance(const float* from, float* to, const TileStep& step) const {
    const auto with_decay = [&]<Decay kDecay>() {
      step.q ? advance_tile<kDecay, true>(from, to, step) : advance_tile<kDecay, false>(from, to, step);
    };
    if (decay_ == Decay::by_head) return with_decay.operator()<Decay::by_head>();
    if (decay_ == Decay::by_key) return with_decay.operator()<Decay::by_key>();
    with_decay.operator()<Decay::by_value>();
  }

  const StateSlots& cache_;
  const Tensor* rates_;
  i64 heads_, key_heads_, key_dim_, value_dim_, decay_width_, beta_width_;
  Decay decay_;
};

// Visits the draft nodes from `first_new` on, and their ancestors, depth first. A node's last child updates its tile in
// place, so a chain needs one scratch tile.
template <class TokenOf>
void add_drafts(Walk& walk, const i64* parents, i64 first_new, i64 nodes, const TokenOf& token_of) {
  std::vector<i64> first_child(nodes, 0), next_sibling(nodes, 0), level(nodes, Visit::kOwn);
  for (i64 node = nodes - 1; node > 0; --node) {
    if (node < first_new && !first_child[node]) continue;
    next_sibling[node] = first_child[parents[node]];
    first_child[parents[node]] = node;
  }
  for (i64 node = first_child[0]; node;) {
    const i64 parent = parents[node];
    level[node] = level[parent] + (!parent || next_sibling[node]);
    walk.levels = std::max(walk.levels, level[node] + 1);
    walk.visits.push_back({token_of(node), level[parent], level[node]});
    if (first_child[node]) {
      node = first_child[node];
      continue;
    }
    while (node && !next_sibling[node]) node = parents[node];
    node = next_sibling[node];
  }
}

}  // namespace

AD_KERNEL(cached_recurrence) {
  const Tensor &q = args.matrix("q"), &k = args.matrix("k"), &v = args.matrix("v"), &decay = args.matrix("decay");
  const Tensor *beta = args.optional("beta", DType::f32, 2), *rates = args.optional("rates", DType::f32, 2);
  const i64 heads = args.integer(), key_heads = args.integer();
  const StateSlots cache = StateSlots::of_pass(args);
  const Recurrence recurrence(cache, rates, heads, key_heads, v.cols(), decay.cols(), beta);
  const i64 rows = cache.spans.rows();
  require_shape(q, "q", {rows, recurrence.key_width()});
  require_shape(k, "k", {rows, recurrence.key_width()});
  require_shape(v, "v", {rows, -1});
  require_shape(decay, "decay", {rows, -1});
  if (beta) require_shape(*beta, "beta", {rows, heads});
  const Tensor& out = args.output().resize(DType::f32, rows, v.cols());

  std::vector<Walk> walks(cache.spans.size());
  for (i64 b = 0; b < cache.spans.size(); ++b) {
    const Span span = cache.spans[b];
    const auto token_at = [&](i64 index) {
      const i64 r = span.row_of(index);
      return Token{k.floats(r), v.floats(r),  decay.floats(r), beta ? beta->floats(r) : nullptr,
                   q.floats(r), out.floats(r)};
    };
    const i64 first_draft = span.first_index + committed_rows(span), first_new = first_draft - span.tree_start;
    for (i64 index = span.first_index; index < first_draft; ++index) {
      const i64 from = index == span.first_index ? Visit::kSource : Visit::kOwn;
      walks[b].visits.push_back({token_at(index), from, Visit::kOwn, cache.checkpoint(b, index + 1)});
    }
    if (first_draft == span.end()) continue;
    for (i64 node = first_new; node < span.nodes(); ++node)
      recurrence.save_draft(b, node, token_at(span.tree_start + node));
    add_drafts(walks[b], cache.trees.ints(b), first_new, span.nodes(), [&](i64 node) {
      return node < first_new ? recurrence.draft(b, node) : token_at(span.tree_start + node);
    });
  }
  recurrence.run(walks);
}

AD_KERNEL(commit_recurrence) {
  const StateSlots cache = StateSlots::of_commit(args);
  const Tensor* rates = args.optional("rates", DType::f32, 2);
  const i64 heads = args.integer(), key_heads = args.integer(), value_width = args.integer(),
            decay_width = args.integer(), has_beta = args.integer();
  const Recurrence recurrence(cache, rates, heads, key_heads, value_width, decay_width, has_beta);
  std::vector<Walk> walks(cache.spans.size());
  for (i64 b = 0; b < cache.spans.size(); ++b) {
    for (i64 depth = 1, length = used_length(cache.trees, b); depth < length; ++depth) {
      float* checkpoint = cache.checkpoint(b, cache.spans[b].tree_start + depth + 1);
      walks[b].visits.push_back(
          {recurrence.draft(b, cache.trees.ints(b)[depth]), Visit::kOwn, Visit::kOwn, checkpoint});
    }
  }
  recurrence.run(walks);
}

}  // namespace ad
