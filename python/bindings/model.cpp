// The model runtime. plait/_runtime reads the files, and keeps track of the requests.
#include "plait/model.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <map>

#include "groups.h"

namespace plait::python {
namespace {

// A dtype, a shape, a file and an offset in it. Without a file, the offset is an address.
using StoredArray = std::tuple<int32_t, std::vector<int64_t>, std::optional<nb::bytes>, int64_t>;
// A name, the values, any scales, and the rows and columns of a block.
using StoredTensor =
    std::tuple<std::string, StoredArray, std::optional<StoredArray>, int64_t, int64_t>;
using Tokens = nb::ndarray<const int32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Logits = nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

plait_stored_array to_c(const StoredArray& array) {
  const auto& [dtype, shape, file, offset] = array;
  plait_stored_array stored = {static_cast<plait_dtype>(dtype),
                               static_cast<int32_t>(shape.size()),
                               {},
                               file ? file->c_str() : nullptr,
                               file ? offset : 0,
                               file ? nullptr : std::bit_cast<const void*>(offset)};
  std::copy_n(shape.begin(), std::min(shape.size(), std::size(stored.shape)), stored.shape);
  return stored;
}

// Lets the library call back into Python, and raises afterwards what Python raised meanwhile.
class Callbacks {
 public:
  int32_t call(const auto& body) {
    const WithGil held;
    try {
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
      body();
    } catch (nb::python_error& error) {
      failure_.emplace(std::move(error));
    }
    return failure_ ? 1 : 0;
  }

  // Another thread may hold the GIL for milliseconds, so this asks for it only now and then.
  int32_t check_signals() {
    const auto now = std::chrono::steady_clock::now();
    if (now - last_check_ < std::chrono::milliseconds(100)) return 0;
    last_check_ = now;
    return call([] {});
  }

  void run(const auto& call_library) {
    const plait_status status = [&] {
      const WithoutGil released;
      return call_library();
    }();
    if (failure_) throw std::move(*failure_);
    if (status != PLAIT_OK) raise_interruption();
    if (status == PLAIT_OUT_OF_MEMORY) {
      PyErr_SetString(PyExc_MemoryError, plait_last_error());
      throw nb::python_error();
    }
    throw_on_error(status);
  }

 private:
  std::optional<nb::python_error> failure_;
  std::chrono::steady_clock::time_point last_check_ = std::chrono::steady_clock::now();
};

class LoadedModel {
 public:
  LoadedModel(const std::vector<std::pair<std::string, std::string>>& settings,
              const std::vector<StoredTensor>& tensors, int32_t dtype, int32_t quantize,
              int64_t cache_bytes, int64_t step_tokens, bool remembers_prefixes, int64_t group,
              nb::handle progress)
      : group_(group != 0 ? group_of(group) : nullptr) {
    std::vector<plait_setting> named;
    named.reserve(settings.size());
    for (const auto& [name, value] : settings) named.push_back({name.c_str(), value.c_str()});
    std::vector<plait_stored_tensor> stored;
    stored.reserve(tensors.size());
    for (const auto& [name, values, scales, rows, columns] : tensors)
      stored.push_back({name.c_str(), to_c(values), scales ? to_c(*scales) : plait_stored_array{},
                        rows, columns});
    const plait_model_source source = {sizeof source, named.data(), std::ssize(named),
                                       stored.data(), std::ssize(stored)};
    Callbacks callbacks;
    auto report = [&](int64_t done, int64_t total) {
      return callbacks.call([&] { progress(done, total); });
    };
    const plait_model_options options = {sizeof options,
                                         static_cast<plait_dtype>(dtype),
                                         static_cast<plait_quantize>(quantize),
                                         cache_bytes,
                                         step_tokens,
                                         remembers_prefixes ? 0 : 1,
                                         group_ ? group_->get() : nullptr,
                                         [](void* state, int64_t done, int64_t total) {
                                           return (*static_cast<decltype(report)*>(state))(done,
                                                                                           total);
                                         },
                                         &report};
    plait_model* model = nullptr;
    callbacks.run([&] { return plait_model_load(&source, &options, &model, nullptr); });
    model_.reset(model);
  }

  [[nodiscard]] nb::dict describe() const {
    plait_model_info info = {};
    info.struct_size = sizeof info;
    throw_on_error(plait_model_describe(model_.get(), &info));
    nb::dict fields;
    fields["dtype"] = core::name_of(info.dtype);
    fields["has_common_bits"] = info.has_common_bits != 0;
    for (const auto& [name, value] : {std::pair{"vocabulary", info.vocabulary},
                                      {"context", info.context},
                                      {"trained_context", info.trained_context},
                                      {"weight_bytes", info.weight_bytes},
                                      {"token_bytes", info.token_bytes},
                                      {"cache_bytes", info.cache_bytes},
                                      {"used_cache_bytes", info.used_cache_bytes},
                                      {"page_tokens", info.page_tokens},
                                      {"step_tokens", info.step_tokens},
                                      {"running", info.running},
                                      {"waiting", info.waiting},
                                      {"steps", info.steps},
                                      {"drafted", info.drafted},
                                      {"accepted", info.accepted}}) {
      fields[name] = value;
    }
    return fields;
  }

  // `settings` is a Sampling of plait/_runtime/sampling.py. The events will be appended to `inbox`.
  int64_t submit(const Tokens& prompt, nb::handle settings, const std::optional<Logits>& logits,
                 nb::object inbox) {
    const auto read = [&]<class T>(const char* name, T& to) {
      to = nb::cast<T>(settings.attr(name));
    };
    plait_request request = {};
    plait_sampling& sampling = request.sampling;
    request.struct_size = sizeof request;
    request.prompt = prompt.data();
    request.prompt_tokens = static_cast<int64_t>(prompt.size());
    request.scores_prompt = nb::cast<bool>(settings.attr("prompt_logprobs")) ? 1 : 0;
    request.speculates = nb::cast<bool>(settings.attr("speculate")) ? 1 : 0;
    request.logits = logits ? logits->data() : nullptr;
    read("max_tokens", request.max_tokens);
    read("top_logprobs", request.alternatives);
    read("repetition_penalty", sampling.repetition_penalty);
    read("presence_penalty", sampling.presence_penalty);
    read("frequency_penalty", sampling.frequency_penalty);
    read("temperature", sampling.temperature);
    read("top_k", sampling.top_k);
    read("top_p", sampling.top_p);
    read("min_p", sampling.min_p);
    read("seed", sampling.seed);
    const auto stop_tokens = nb::cast<std::vector<int32_t>>(settings.attr("stop_token_ids"));
    request.stop_tokens = stop_tokens.data();
    request.stop_count = std::ssize(stop_tokens);
    std::vector<plait_token_value> biases;
    for (const auto [token, value] : nb::cast<nb::dict>(settings.attr("logit_bias")))
      biases.push_back({nb::cast<int32_t>(token), nb::cast<float>(value)});
    sampling.biases = biases.data();
    sampling.bias_count = std::ssize(biases);
    int64_t number = 0;
    throw_on_error(plait_model_submit(model_.get(), &request, &number));
    open_[number] = {std::move(inbox), logits};
    return number;
  }

  void cancel(int64_t number) {
    throw_on_error(plait_model_cancel(model_.get(), number));
    open_.extract(number);
  }

  // The events are delivered here and not in Python, where Ctrl-C could lose another thread's.
  // It appends the problems that the tuner could search to `problems`, unless that is None.
  void step(nb::handle problems) {
    struct State {
      Callbacks callbacks;
      std::vector<plait_problem> problems;
      std::vector<std::pair<plait_event, std::vector<std::pair<int32_t, float>>>> events;
    } state;
    plait_listener listener = {
        sizeof listener,
        [](void* own, const plait_event* event) {
          auto& [copy, alternatives] = static_cast<State*>(own)->events.emplace_back();
          copy = *event;
          for (const auto [token, value] : std::span(event->alternatives, event->alternative_count))
            alternatives.emplace_back(token, value);
        },
        [](void* own) { return static_cast<State*>(own)->callbacks.check_signals(); }, &state,
        nullptr};
    if (!problems.is_none()) {
      listener.see_problem = [](void* own, const plait_problem* problem) {
        static_cast<State*>(own)->problems.push_back(*problem);
      };
    }
    state.callbacks.run([&] { return plait_model_step(model_.get(), &listener, nullptr); });
    for (const plait_problem& problem : state.problems)
      problems.attr("append")(
          nb::make_tuple(problem.op, to_tuple({problem.sizes, 3}), problem.transpose_b));
    for (const auto& [event, alternatives] : state.events) {
      const auto request = open_.find(event.request);
      if (request == open_.end()) continue;
      const nb::object inbox = request->second.inbox;
      if (event.kind > PLAIT_NEW_TOKEN) open_.erase(request);
      inbox.attr("append")(nb::make_tuple(event.request, static_cast<int>(event.kind), event.token,
                                          event.logprob, alternatives, event.cached_tokens));
    }
  }

  [[nodiscard]] nb::bytes follow(bool is_patient) const {
    const void* message = nullptr;
    size_t bytes = 0;
    Callbacks().run([&] {
      return plait_model_follow(model_.get(), is_patient ? 1 : 0, &message, &bytes, nullptr);
    });
    return nb::bytes(message, bytes);
  }

  void announce(const nb::bytes& message) const {
    const std::span bytes(message.c_str(), message.size());
    Callbacks().run([&] { return plait_model_announce(model_.get(), bytes.data(), bytes.size()); });
  }

 private:
  struct OpenRequest {
    nb::object inbox;
    std::optional<Logits> logits;
  };

  std::map<int64_t, OpenRequest> open_;  // the GIL guards it
  std::shared_ptr<Group> group_;
  std::unique_ptr<plait_model, decltype(&plait_model_free)> model_{nullptr, plait_model_free};
};

}  // namespace

void bind_model(nb::module_& module) {
  module.attr("MAX_ALTERNATIVES") = PLAIT_MAX_ALTERNATIVES;
  module.attr("MAX_STEP_TOKENS") = PLAIT_MAX_STEP_TOKENS;
  module.def("check_family",
             [](const char* name) { throw_on_error(plait_model_check_family(name)); });
  nb::class_<LoadedModel>(module, "Model")
      .def(nb::init<const std::vector<std::pair<std::string, std::string>>&,
                    const std::vector<StoredTensor>&, int32_t, int32_t, int64_t, int64_t, bool,
                    int64_t, nb::handle>())
      .def("describe", &LoadedModel::describe)
      .def("submit", &LoadedModel::submit, nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("cancel", &LoadedModel::cancel)
      .def("step", &LoadedModel::step, nb::arg().none() = nb::none())
      .def("follow", &LoadedModel::follow)
      .def("announce", &LoadedModel::announce);
}

}  // namespace plait::python
