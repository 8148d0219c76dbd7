// Runs kernel calls read from standard input, and writes what they produce. `test_other_isas.py` builds it
// for instruction sets that Python cannot load here, and describes the format.
#include <cstdio>
#include <cstring>
#include <deque>
#include <vector>

#include "program.h"

using namespace ad;

static i64 next_integer() {
  i64 value = 0;
  return std::fread(&value, sizeof value, 1, stdin) ? value : 0;
}

static std::string next_bytes() {
  std::string bytes(next_integer(), '\0');
  if (std::fread(bytes.data(), 1, bytes.size(), stdin) != bytes.size()) std::exit(2);
  return bytes;
}

int main() {
  for (std::string name; !(name = next_bytes()).empty();) {
    std::deque<std::string> blobs;
    std::deque<Tensor> tensors;
    std::vector<const std::string*> written;
    std::vector<Arg> args(next_integer());
    for (Arg& arg : args) {
      const i64 kind = next_integer();
      std::string& blob = blobs.emplace_back(next_bytes());
      if (kind == 'n') std::memcpy(&arg, blob.data(), sizeof arg);
      if (kind == 's') arg.text = blob.c_str();
      if (kind == 'w') written.push_back(&blob);
      if (kind != 'r' && kind != 'w') continue;
      arg.tensor = &tensors.emplace_back(Tensor{blob.data(), DType{next_integer()}, next_integer(), {}, 0, nullptr});
      for (i64& size : arg.tensor->shape) size = next_integer();
      arg.tensor->row_stride = next_integer();
    }
    std::vector<Tensor> outputs(next_integer());
    std::deque<Scratch> storage;
    for (Tensor& output : outputs) {
      output.storage = &storage.emplace_back();
      args.push_back({&output});
    }
    Call call{ad_kernel(name.c_str()), args.data(), 0};
    if (ad_run(&call, 1, 2, nullptr) >= 0) return std::fprintf(stderr, "%s: %s\n", name.c_str(), ad_error()), 1;
    for (const Tensor& out : outputs)
      std::fwrite(out.data, out.dtype == DType::f32 ? 4 : 8, out.rows() * out.cols(), stdout);
    for (const std::string* blob : written) std::fwrite(blob->data(), 1, blob->size(), stdout);
  }
}
