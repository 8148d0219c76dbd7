// What the host and the device agree on: the ops that run in CUDA, and the threads of a block.
#pragma once

#include "../common/build_tree.h"
#include "../common/commit_path.h"
#include "../common/verify_tree.h"

#define AD_EACH_OP(APPLY)                                        \
  APPLY(build_tree, BuildTree)                                   \
  APPLY(verify_tree_greedy, VerifyGreedy)                        \
  APPLY(tree_speculative_sampling_target_only, SampleTargetOnly) \
  APPLY(commit_path, CommitPath)

namespace ad {

constexpr int kThreads = 256;

}  // namespace ad
