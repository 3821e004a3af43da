// The table that holds a target's rows: finding it, creating it, and keeping its columns in line with the mapping.
#pragma once

#include "destinations/postgres/client.hpp"

namespace trickle::destination::postgres {

struct Table {
    struct Column {
        /// Quoted.
        std::string name;
        /// Without its modifier or its domain: a cast to those would cut a value short, where an assignment refuses.
        std::string base_type;
        bool is_generated;
    };

    /// Quoted.
    std::string name;
    /// As rows_of() gives it.
    std::string rows;
    /// One for each of the target's.
    std::vector<Column> columns;

    /// Throws unless the table has the target's columns, and a unique index for its key.
    static Table describe(Client &client, const std::string &name, const TrickleTarget &target);
};

/// Quoted.
std::string live_name(const TrickleTarget &target);

/// Empty if there is no such table.
std::string oid_of(Client &client, const std::string &name);

/// The table as a statement has to name it to reach its own rows and its partitions', but not those of tables that
/// inherit from it.
std::string rows_of(Client &client, const std::string &name);

/// Creates the table if it is missing. One that trickle has created is altered to suit the target, and with
/// `may_empty` also loses old columns and gets another key.
void prepare_table(Client &client, const std::string &name, const TrickleTarget &target, bool may_empty);
/// An empty table with the constraints and indexes of the other, if that exists.
void prepare_copy(Client &client, const std::string &name, const std::string &original, const TrickleTarget &target);

} // namespace trickle::destination::postgres
