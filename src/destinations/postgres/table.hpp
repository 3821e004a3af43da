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
        /// GENERATED ALWAYS AS IDENTITY, which no UPDATE can set.
        bool is_identity;
        /// The OID of the sequence that gives it its default, if the role may set that.
        std::string sequence;
    };

    /// Quoted.
    std::string name;
    /// As rows_of() gives it.
    std::string rows;
    /// One for each of the target's.
    std::vector<Column> columns;
    /// A foreign key that cannot be deferred leads to it or from it.
    bool is_linked = false;
    /// One that leads to it has an action, or RESTRICT. So no row may be deleted only to be put back.
    bool has_actions = false;
    /// Such an action changes the rows of a table that is no target. describe() leaves that to its caller.
    bool has_outside_actions = false;
    /// Such an action reaches a target that is left out, and goes on from there. That too is left to the caller.
    bool acts_through_left_out = false;
    /// Each list of the target's columns, other than its key, by which a foreign key with an action refers to it.
    std::vector<std::vector<std::size_t>> references = {};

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

/// Whether a comment says that trickle has made the table or the column.
bool is_marked(std::string_view comment);
/// Notes in a table of trickle's own what its key is.
void mark_key(Client &client, const std::string &name, const TrickleTarget &target);
/// The type's name at the destination, where one that is missing is kept as text.
std::string type_at_destination(Client &client, const char *type);

/// Creates the table if it is missing. One that trickle has created is altered to suit the target, and with
/// `may_empty` also loses old columns and gets another key.
void prepare_table(Client &client, const std::string &name, const TrickleTarget &target, bool may_empty);
/// An empty table with the constraints and indexes of the other, if that exists.
void prepare_copy(Client &client, const std::string &name, const std::string &original, const TrickleTarget &target);

} // namespace trickle::destination::postgres
