#!/usr/bin/env bash
# Builds Plait in build/gpu, runs the tests, compute-sanitizer and the benchmarks on the first GPU, and
# writes build/gpu/report.md. Every step runs even if one before it failed.
#
# It uses what is installed: nvcc, cmake, and a Python with torch, NumPy, ml_dtypes, rich, matplotlib,
# charset-normalizer, nanobind, pytest, pytest-xdist and hypothesis. Arguments go to CMake.
set -u
cd "$(dirname "$0")/../.."
python=$(command -v "${PYTHON:-python3}")
build=$PWD/build/gpu
report=$build/report.md
jobs=$(getconf _NPROCESSORS_ONLN)
failures=0

step() {
  local title=$1 start=$SECONDS verdict=passed
  shift
  "$@" >"$build/step.log" 2>&1 || verdict=FAILED
  echo "$title: $verdict, $((SECONDS - start)) s"
  printf '\n## %s: %s\n\n```\n%s\n```\n' "$title" "$verdict" "$(tail -n 150 "$build/step.log")" \
    >>"$report"
  [ $verdict = passed ] || ((++failures))
}

compile() {
  cmake -S . -B "$build" -DPLAIT_CUDA=ON -DPLAIT_PYTHON=ON -DPLAIT_AMX=ON \
    -DPython_EXECUTABLE="$python" -DCMAKE_INSTALL_LIBDIR=lib "$@" &&
    cmake --build "$build" -j "$jobs" >/dev/null &&
    cmake --install "$build" --prefix "$build/site/plait" >/dev/null &&
    cp -r python/plait "$build/site/"
}

mkdir -p "$build"
echo "# Plait on a GPU" >"$report"
export PYTHONPATH=$build/site${PYTHONPATH:+:$PYTHONPATH}

step Build compile "$@"
step Machine "$python" -m plait info --device cuda
if ((failures == 0)); then
  step "C and C++ tests" ctest --test-dir "$build" --output-on-failure -j "$jobs" -E emulated
  step "Ascend-style runtime" env PLAIT_ACL_DEVICE=cuda "$build/tests/cpp/ascend_runtime"
  step "Python tests" "$python" -m pytest -q tests/python/test_cuda.py
  step "Kernel tests" "$python" -m pytest -q -n 4 --device cuda tests/python/kernels
  for tool in memcheck racecheck synccheck; do
    step "compute-sanitizer, $tool" \
      compute-sanitizer --tool $tool --error-exitcode 1 "$build/tests/cpp/run_checks" cuda
  done
  for suite in mhc static matmul; do
    step "Benchmark, $suite" "$python" -m plait bench $suite --device cuda --seconds 0.05
  done
  step "Benchmark, comm" "$python" -m plait bench comm --device cuda --seconds 0.05
  step "Benchmark, tune" "$python" -m plait bench tune --device cuda
  step Sweep "$python" -m plait sweep 16 64 4096 4 --device cuda
  step Link "$python" -m plait link --device cuda --out "$build/link"
fi
echo "$report: $failures failed"
((failures == 0))
