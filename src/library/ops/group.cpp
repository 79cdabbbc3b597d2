// Making, asking and freeing groups.
#include <cstring>

#include "comm/collectives.h"
#include "comm/rendezvous.h"
#include "ops/operands.h"

using namespace plait;
using namespace plait::ops;

namespace {

comm::Timeout timeout_of(const plait_group_options* options) {
  if (options == nullptr) return {PLAIT_DEFAULT_TIMEOUT, nullptr, nullptr};
  require_struct("options", options);
  require(options->timeout >= 0, "options.timeout is ", options->timeout,
          "; expected a number of seconds, or 0 for the default");
  require(options->link == PLAIT_LINK_AUTO || options->link == PLAIT_LINK_ENGINE,
          "options.link is ", options->link, "; expected a plait_link");
  return {options->timeout > 0 ? options->timeout : PLAIT_DEFAULT_TIMEOUT, options->interrupted,
          options->state};
}

void require_place(int32_t rank, int32_t size, plait_group** group) {
  require(size >= 1 && size <= PLAIT_MAX_RANKS, "size is ", size, "; expected 1 to ",
          PLAIT_MAX_RANKS);
  require(rank >= 0 && rank < size, "rank is ", rank, "; expected 0 to ", size - 1);
  require(group != nullptr, "group is missing");
}

}  // namespace

plait_status plait_group_from_engine(const plait_engine* engine, const plait_group_options* options,
                                     plait_group** group) {
  return guard("group_from_engine", [&] {
    require_struct("engine", engine);
    auto owned = std::make_unique<comm::Engine>(*engine);
    require(engine->send != nullptr && engine->receive != nullptr && engine->test != nullptr,
            "engine.send, engine.receive or engine.test is missing");
    require_place(engine->rank, engine->size, group);
    const comm::Timeout timeout = timeout_of(options);
    *group = new plait_group(std::move(owned),
                             options == nullptr || options->link == PLAIT_LINK_AUTO, timeout);
  });
}

plait_status plait_group_from_name(const char* name, int32_t rank, int32_t size,
                                   const plait_group_options* options, plait_group** group) {
  return guard("group_from_name", [&] {
    require(name != nullptr, "name is missing");
    require(*name != '\0' && std::strlen(name) <= comm::kLongestName, "name is '", name,
            "'; expected 1 to ", comm::kLongestName, " bytes");
    require_place(rank, size, group);
    const comm::Timeout timeout = timeout_of(options);
    require(options == nullptr || options->link == PLAIT_LINK_AUTO,
            "options.link is PLAIT_LINK_ENGINE, but this group has no engine");
    *group = new plait_group(name, rank, size, timeout);
  });
}

plait_status plait_group_get_info(const plait_group* group, plait_group_info* info) {
  return guard("group_get_info", [&] {
    require(group != nullptr, "group is missing");
    require_struct("info", info);
    info->rank = group->rank();
    info->size = group->size();
    info->hosts = group->hosts();
    info->host_ranks = group->host_ranks();
  });
}

plait_status plait_group_get_cores(const plait_group* group, int32_t* cores) {
  return guard("group_get_cores", [&] {
    require(group != nullptr, "group is missing");
    require(cores != nullptr, "cores is missing");
    *cores = group->cores();
  });
}

plait_status plait_group_set_timeout(plait_group* group, double seconds) {
  return guard("group_set_timeout", [&] {
    require(group != nullptr, "group is missing");
    require(seconds > 0, "seconds is ", seconds, "; expected more than 0");
    group->set_timeout(seconds);
  });
}

plait_status plait_group_check(plait_group* group) {
  return guard("group_check", [&] {
    require(group != nullptr, "group is missing");
    group->check();
  });
}

uint64_t plait::ops::calls_on(const plait_group* group) noexcept {
  return group != nullptr ? group->calls() : 0;
}

void plait_group_skip_call(plait_group* group) {
  if (group != nullptr) comm::skip(*group);
}

void plait_group_free(plait_group* group) { delete group; }
