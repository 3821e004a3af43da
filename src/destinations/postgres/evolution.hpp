// Altering a table to follow the migrations of its source.
#pragma once

#include "destinations/postgres/table.hpp"

namespace trickle::destination::postgres {

/// Whether a column of the old type can get the new one and keep its values.
bool is_wider(std::string_view old_type, std::string_view new_type);

/// For a sync that may alter the user's table too: gives it the columns that it lacks, and widens those that are too
/// narrow. In any table of the sync's own, or with that permission, it also renames columns as their sources have been.
void follow_source(Client &client, const Host &host, std::uint32_t target);

/// Gives the enums of the table's columns the labels that they lack, where the sync may. Returns whether there were
/// any.
bool add_labels(Client &client, const Host &host, std::uint32_t target, const std::string &name);

} // namespace trickle::destination::postgres
