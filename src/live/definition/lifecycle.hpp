#pragma once

#include "pg/ddl/followers.hpp"

namespace trickle::live {

extern const pg::Follower query_follower;

} // namespace trickle::live
