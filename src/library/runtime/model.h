// A loaded model: the network, and the engine that feeds it. This is where threads and ranks meet.
#pragma once

#include <mutex>
#include <thread>

#include "runtime/engine/scheduler.h"
#include "runtime/network.h"

namespace plait::runtime {

class Model {
 public:
  Model(const plait_model_source& source, const plait_model_options& options,
        const core::Executor& executor);

  void describe(plait_model_info& info);
  int64_t submit(const plait_request& request);
  void cancel(int64_t number);
  void step(const plait_listener& listener, const core::Context& context);

  std::span<const std::byte> follow(bool is_patient, const core::Context& context);
  void announce(std::span<const std::byte> message);

 private:
  // Holds the model for one step, or one exchange with the other ranks.
  class Turn;

  [[nodiscard]] Limits limits_for(const plait_model_options& options) const;
  void require_first_rank(bool is_expected) const;
  void take_news();
  void run_everywhere(const Step& step, const Network::Observer& observer,
                      const core::Context& context);

  Ranks ranks_;
  Network network_;
  Limits limits_;
  Scheduler scheduler_;
  int64_t identity_;  // ranks that differ in it cannot work together
  std::vector<std::byte> message_;

  std::mutex turn_lock_;  // guards all that is above
  std::atomic<std::thread::id> turn_holder_;

  std::mutex news_lock_;  // guards all that is below, and is never held for long
  plait_model_info info_;
  int64_t requests_ = 0;
  std::deque<std::unique_ptr<Sequence>> submitted_;
  std::set<int64_t> cancelled_;
};

}  // namespace plait::runtime

// The handle that the C interface gives out.
struct plait_model : plait::runtime::Model {
  using Model::Model;
};
