// The collectives' cases, for the CPU and for GPUs.
#pragma once

#include <random>
#include <vector>

#include "plait/plait.hpp"

using plait::Tensor;
using Floats = std::vector<float>;

// Small whole numbers, so that every order of summing gives the same answer.
inline Floats values_of(int seed, int64_t count) {
  std::minstd_rand random(seed + 1);
  Floats values(count);
  for (float& value : values) value = static_cast<float>(random() % 15) - 7;
  return values;
}

inline Floats product_of(const Floats& a, const Floats& b, int64_t m, int64_t n, int64_t k,
                         Floats sums) {
  for (int64_t i = 0; i < m * n; ++i) {
    for (int64_t j = 0; j < k; ++j) sums[i] += a[i / n * k + j] * b[j * n + i % n];
  }
  return sums;
}

// Every operator on one shape. Returns whether all were right. `place` puts values on a device, and
// gets them back.
bool run_shape(const plait::Group& group, auto& place, int64_t m, int64_t n, int64_t k,
               const plait::Context& context) {
  const auto [unused, rank, size, hosts, host_ranks] = group.info();
  const int64_t first = m / size * rank + std::min<int64_t>(rank, m % size);
  const int64_t own = m / size + (rank < m % size ? 1 : 0);
  const auto share = [&](const Floats& all, int64_t width) {
    return Floats(all.begin() + first * width, all.begin() + (first + own) * width);
  };
  const Floats a = values_of(rank, m * k);
  const Floats b = values_of(rank + 100, k * n);
  const Floats bias = values_of(200, n);
  Floats biases(m * n);
  for (int64_t i = 0; i < m * n; ++i) biases[i] = bias[i % n];
  Floats total = biases;
  Floats sum_of_a(m * k);
  for (int peer = 0; peer < size; ++peer) {
    const Floats theirs = values_of(peer, m * k);
    total = product_of(theirs, values_of(peer + 100, k * n), m, n, k, total);
    for (int64_t i = 0; i < m * k; ++i) sum_of_a[i] += theirs[i];
  }
  const Tensor left = place.put(a, {m, k});
  const Tensor right = place.put(b, {k, n});
  const Tensor added = place.put(bias, {n});

  const Tensor reduced = place.put(a, {m, k});
  const Tensor scattered = place.put(Floats(own * k, -99), {own, k});
  const Tensor gathered = place.put(Floats(m * k, -99), {m, k});
  plait::all_reduce(reduced, reduced, group, context);
  plait::reduce_scatter(left, scattered, group, context);
  plait::all_gather(scattered, m, gathered, group, context);

  const Tensor whole = place.put(Floats(m * n, -99), {n, m}).transposed();
  const Tensor part = place.put(Floats(own * n, -99), {own, n});
  const Tensor after = place.put(Floats(m * n, -99), {m, n});
  const Tensor stacked = place.put(Floats(m * k, -99), {m, k});
  plait::matmul_all_reduce(left, right, added, whole, group, context);
  plait::matmul_reduce_scatter(left, right, added, part, group, context);
  plait::all_gather_matmul(scattered, right, added, m, after, stacked, group, context);

  Floats transposed(m * n);
  for (int64_t i = 0; i < m * n; ++i) transposed[i % n * m + i / n] = total[i];
  return place.get(reduced) == sum_of_a && place.get(scattered) == share(sum_of_a, k) &&
         place.get(gathered) == sum_of_a && place.get(whole) == transposed &&
         place.get(part) == share(total, n) && place.get(stacked) == sum_of_a &&
         place.get(after) == product_of(sum_of_a, b, m, n, k, biases);
}

bool run_shapes(const plait::Group& group, auto& place, int rounds) {
  std::minstd_rand random(7);  // the same on every rank
  const auto up_to = [&](unsigned most) { return static_cast<int64_t>(random() % (most + 1)); };
  bool is_right = true;
  for (int round = 0; round < rounds; ++round) {
    // Only rank 0's plan may count.
    const plait_plan plan = {sizeof plan, up_to(24) + group.info().rank, up_to(3) * 13, up_to(3)};
    plait::Context context = place.context;
    context.plan = round == 3 ? nullptr : &plan;
    const int64_t m = round == 0 ? 0 : up_to(round % 3 == 0 ? 4 : 40);
    const int64_t n = round == 1 ? 0 : up_to(50);
    const int64_t k = round == 2 ? 0 : round == 4 ? 300 : up_to(30);
    is_right &= run_shape(group, place, m, n, k, context);
  }
  return is_right;
}
