// Creating, changing, resetting and dropping groups, and so transformations.
#pragma once

#include "relay/groups/checkpoint.hpp"

namespace trickle::relay {

/// The caller has checked its privileges, and that the name is free.
feed::ConsumerId create_group(Group group, std::span<const Oid> left_out_of_snapshot = {});
/// With `is_paused` false, it resumes the group.
void alter_group(const Group &group, std::optional<bool> is_paused, const std::optional<pg::Options> &options);
/// Gives it the handler and the options of `wanted`, and keeps its place. Returns false if it has them already.
bool replace_group(const Group &group, const Group &wanted);
/// Pauses or resumes all the stream's groups and transformations.
void alter_groups(Oid stream, bool is_paused);
/// `at` is for the starts that need one.
void reset_group(const Group &group, Start start, const char *at = nullptr);
void backfill_group(const Group &group, const pg::Vector<Oid> &tables);
void drop_group(const Group &group);

/// The current search path, made safe to keep for a handler or a callback.
const char *pinned_search_path();

} // namespace trickle::relay
