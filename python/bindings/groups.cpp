#include "groups.h"

#include <nanobind/stl/string.h>

#include <map>
#include <optional>

namespace plait::python {
namespace {

// The GIL guards this. It is never destroyed, as an engine cannot be released without Python.
auto& groups = *new std::map<int64_t, std::shared_ptr<Group>>;
int64_t groups_made = 0;
thread_local uint64_t calls_counted = 0;

thread_local std::optional<nb::python_error> interruption;

int32_t run_signal_handlers(void* /*state*/) {
  const WithGil held;
  if (PyErr_CheckSignals() != 0) interruption.emplace();
  return interruption ? 1 : 0;
}

// An object with send(peer, memory) and receive(peer, memory), which return a request;
// test(request); and close().
struct PythonEngine {
  template <class Body>
  static const char* call(void* state, const Body& body) {
    auto& self = *static_cast<PythonEngine*>(state);
    const WithGil held;
    try {
      body(self.object);
      return nullptr;
    } catch (nb::python_error& error) {
      self.failure = nb::str(error.value()).c_str();
      if (!error.matches(PyExc_Exception)) interruption.emplace(std::move(error));
      return self.failure.c_str();
    }
  }

  static const char* start(void* state, const char* method, int32_t peer, const void* data,
                           size_t bytes, void** request) {
    return call(state, [&](nb::handle engine) {
      const nb::object memory =
          nb::steal(PyMemoryView_FromMemory(static_cast<char*>(const_cast<void*>(data)),
                                            static_cast<Py_ssize_t>(bytes), PyBUF_WRITE));
      *request = engine.attr(method)(peer, memory).release().ptr();
    });
  }

  static plait_engine describe(nb::object object) {
    const auto rank = nb::cast<int32_t>(object.attr("rank"));
    const auto size = nb::cast<int32_t>(object.attr("size"));
    return {sizeof(plait_engine),
            rank,
            size,
            new PythonEngine{std::move(object), {}},
            [](void* state, int32_t peer, const void* data, size_t bytes, void** request) {
              return start(state, "send", peer, data, bytes, request);
            },
            [](void* state, int32_t peer, void* data, size_t bytes, void** request) {
              return start(state, "receive", peer, data, bytes, request);
            },
            [](void* state, void* request, int32_t* is_done) {
              return call(state, [&](nb::handle engine) {
                const nb::handle held = static_cast<PyObject*>(request);
                *is_done = engine.attr("test")(held).is(Py_True) ? 1 : 0;
                if (*is_done != 0) held.dec_ref();
              });
            },
            [](void* state) {
              call(state, [](nb::handle engine) { engine.attr("close")(); });
              const WithGil held;
              delete static_cast<PythonEngine*>(state);
            }};
  }

  nb::object object;
  std::string failure;
};

// Returns the number, rank, size, hosts, ranks on this host, and this rank's cores.
template <class Make>
nb::tuple join(double timeout, bool is_engine_forced, const Make& make) {
  GroupOptions options;
  options.timeout = timeout;
  options.link = is_engine_forced ? PLAIT_LINK_ENGINE : PLAIT_LINK_AUTO;
  options.interrupted = run_signal_handlers;
  std::shared_ptr<Group> group;
  interruptibly([&] { group = std::make_shared<Group>(make(options)); });
  const plait_group_info info = group->info();
  // The number is all that a compiled graph holds of its group, and graphs are cached from job to
  // job. So it ends in the size and the rank, on which the results' shapes depend.
  const int64_t number = (++groups_made * 10'000 + info.size) * 10'000 + info.rank;
  groups[number] = group;
  return nb::make_tuple(number, info.rank, info.size, info.hosts, info.host_ranks, group->cores());
}

}  // namespace

std::shared_ptr<Group> group_of(int64_t number) {
  const auto found = groups.find(number);
  if (found == groups.end()) throw std::runtime_error("the group is closed");
  return found->second;
}

void count_group_call() { ++calls_counted; }

void skip_group_call(int64_t number) {
  if (!groups.contains(number)) return;
  const std::shared_ptr<Group> group = group_of(number);
  const WithoutGil released;
  count_group_call();
  plait_group_skip_call(group->get());
}

void raise_interruption() {
  if (!interruption) return;
  interruption->restore();
  interruption.reset();
  throw nb::python_error();
}

void bind_groups(nb::module_& module) {
  module.attr("DEFAULT_TIMEOUT") = PLAIT_DEFAULT_TIMEOUT;
  module.def("group_from_engine", [](nb::object object, double timeout, bool is_engine_forced) {
    const plait_engine engine = PythonEngine::describe(std::move(object));
    return join(timeout, is_engine_forced,
                [&](const GroupOptions& options) { return Group::from_engine(engine, options); });
  });
  module.def("group_from_name", [](const std::string& name, int rank, int size, double timeout) {
    return join(timeout, false, [&](const GroupOptions& options) {
      return Group::from_name(name.c_str(), rank, size, options);
    });
  });
  module.def("check_group", [](int64_t number) { group_of(number)->check(); });
  module.def("set_group_timeout",
             [](int64_t number, double seconds) { group_of(number)->set_timeout(seconds); });
  module.def("close_group", [](int64_t number) { groups.extract(number); });
  module.def("calls_counted", [] { return calls_counted; });
  module.def("skip_call", skip_group_call);
}

}  // namespace plait::python
