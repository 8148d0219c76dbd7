// The ops of ../common, with one thread for a block.
#include "../common/build_tree.h"
#include "../common/commit_path.h"
#include "../common/verify_tree.h"

namespace ad {
namespace {

class LoneThread {
 public:
  static constexpr i64 thread() { return 0; }
  static constexpr i64 size() { return 1; }
  static void sync() {}
  static i64 sum(i64 value) { return value; }
  int16_t* scratch() { return scratch_; }

 private:
  int16_t scratch_[kMaxNodes];
};

template <class Op>
void run_op(Args args) {
  const Op op(args);
  LoneThread block;
  for (i64 b = 0; b < op.requests(); ++b)
    if (const Fault fault = op.check(block, b); fault != Fault::none) throw std::invalid_argument(explain(fault));
  for (i64 b = 0; b < op.requests(); ++b) op.run(block, b);
}

}  // namespace

AD_KERNEL(build_tree) { run_op<BuildTree>(args); }
AD_KERNEL(verify_tree_greedy) { run_op<VerifyGreedy>(args); }
AD_KERNEL(tree_speculative_sampling_target_only) { run_op<SampleTargetOnly>(args); }
AD_KERNEL(commit_path) { run_op<CommitPath>(args); }

}  // namespace ad
