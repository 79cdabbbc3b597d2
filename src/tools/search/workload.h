// A problem's call, on arrays of its own: a search never touches anyone else's.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "common/device.h"
#include "search/problem.h"

namespace plait::tuning {

class Workload {
 public:
  // It takes no memory until `fill`.
  Workload(const Problem& problem, plait_group* group, const plait_executor* executor);
  Workload(const Workload&) = delete;
  Workload& operator=(const Workload&) = delete;
  ~Workload() = default;

  // Throws unless this many ranks' workloads fit in the memory together.
  void require_room(int host_ranks) const;
  void fill(unsigned seed);

  // Returns the seconds that each took.
  [[nodiscard]] double run(int64_t calls) const;

  // A result that a plan leaves unwritten stays NaN.
  void spoil_results() const;
  void expect_these_results();
  [[nodiscard]] bool has_expected_results() const;

 private:
  struct Array {
    [[nodiscard]] double bytes() const;

    plait_tensor tensor;
    double deviation;  // of an input's values; zero for a result
    std::shared_ptr<void> memory{};
    std::vector<std::byte> expected{};
  };

  const plait_tensor* input(const core::Shape& shape, plait_dtype dtype, double deviation = 1);
  const plait_tensor* result(const core::Shape& shape, plait_dtype dtype) {
    return input(shape, dtype, 0);
  }
  const plait_tensor* matrix(int64_t rows, int64_t columns, bool is_transposed, double deviation);

  using Call = std::function<plait_status()>;
  Call product_call(plait_group* group);
  Call linear_call();
  Call static_call();
  Call dynamic_call();

  const Problem& problem_;
  const devices::Device& device_;
  std::shared_ptr<void> selection_;
  plait_context context_;
  plait_mhc_params params_{};
  std::deque<Array> arrays_;
  Call call_;
};

}  // namespace plait::tuning
