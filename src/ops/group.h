// The handle that the C interface gives out.
#pragma once

#include "comm/group.h"

struct plait_group : plait::comm::Group {
  using Group::Group;
};
