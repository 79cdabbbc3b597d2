// Streams and events. Work on an eager stream, such as the default one, is done at once. On a lazy
// one it is done as late as it may be, so that a missing wait between two streams shows.
#pragma once

#include <chrono>
#include <deque>
#include <vector>

#include "grid.h"

// The work of the streams that took part in a capture, in the order in which it was queued.
struct Graph {
  std::vector<shim::Body> work;
  std::vector<struct Stream*> streams;
};

struct Stream {
  void finish(size_t count);

  bool is_lazy = false;
  size_t done = 0;
  std::deque<shim::Body> waiting{};
  Graph* capture = nullptr;
};

struct Event {
  std::chrono::steady_clock::time_point time;
  Stream* stream = nullptr;
  size_t count = 0;  // of that stream's work, which came before
};

namespace shim {

// Of the streams that this thread has the library create.
inline thread_local bool are_new_streams_lazy = true;

void enqueue(Stream* stream, Body work);

}  // namespace shim
