#!/bin/sh
# Builds a wheel for every Linux with glibc 2.28 or later, as torch's are, into dist/ or the folder that is given.
# It needs only Python. The compiler is Zig's Clang, which links to that glibc's symbols and its own static C++ library.
set -eu

root=$(cd "$(dirname "$0")/.." && pwd)
output=${1:-$root/dist}
machine=$(uname -m)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
trap 'exit 130' INT TERM

"${PYTHON:-python3}" -m venv "$scratch/tools"
export PATH="$scratch/tools/bin:$PATH"
python -m pip install --quiet 'ziglang==0.17.*' 'auditwheel>=6.8' patchelf

echo "Compiling the kernels, which takes a few minutes" >&2
zig=$(python -c 'import ziglang; print(ziglang.__path__[0])')/zig
# Flags from the environment, such as -march=native, could tie the wheel to this machine. Without -Bsymbolic, the
# libraries could get torch's `operator new`, whose exceptions their own C++ library cannot catch.
CXX="$zig c++ -target $machine-linux-gnu.2.28" \
    CXXFLAGS=-g0 LDFLAGS='-s -Wl,-Bsymbolic' \
    ZIG_GLOBAL_CACHE_DIR="$scratch/zig" ZIG_LOCAL_CACHE_DIR="$scratch/zig" \
    python -m pip wheel --quiet --no-deps --wheel-dir "$scratch/unchecked" "$root"

# It gives the wheel this tag, or fails if a library needs anything that the tag does not promise.
auditwheel repair --plat "manylinux_2_28_$machine" --only-plat --wheel-dir "$output" "$scratch"/unchecked/*.whl
