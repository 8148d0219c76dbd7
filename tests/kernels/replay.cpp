// Runs kernel calls read from standard input, and writes what they produce; `replay.py` describes the format.
// It is for builds that Python cannot load: other instruction sets, and sanitizers.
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

// An allocation of exactly its size, so that ASan sees an access one byte past it.
using Bytes = std::vector<char>;

static Bytes next_bytes() {
  Bytes bytes(next_integer());
  if (!bytes.empty() && !std::fread(bytes.data(), bytes.size(), 1, stdin)) std::exit(2);
  return bytes;
}

static std::string next_name() {
  const Bytes bytes = next_bytes();
  return {bytes.begin(), bytes.end()};
}

static void write_bytes(const void* data, i64 size) {
  if (size && !std::fwrite(data, size, 1, stdout)) std::exit(2);
}

int main() {
  for (std::string name; !(name = next_name()).empty();) {
    std::deque<Bytes> blobs;
    std::deque<Tensor> tensors;
    std::vector<const Bytes*> written;
    std::vector<Arg> args(next_integer());
    for (Arg& arg : args) {
      const i64 kind = next_integer();
      Bytes& blob = blobs.emplace_back(next_bytes());
      if (kind == 'n') std::memcpy(&arg, blob.data(), sizeof arg);
      if (kind == 's') arg.text = blob.data();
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
      write_bytes(out.data, (out.dtype == DType::f32 ? 4 : 8) * out.rows() * out.cols());
    for (const Bytes* blob : written) write_bytes(blob->data(), blob->size());
  }
}
