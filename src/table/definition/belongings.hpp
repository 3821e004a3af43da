// What a column of a stream table keeps when it has to be dropped and added again: its settings, indexes, constraints,
// policies and grants, and whatever reads it.
#pragma once

#include "pg/ddl/followers.hpp"
#include "table/definition/definition.hpp"

namespace trickle::table {

/// Statements that add the constraints which the table cannot meet before it is filled.
using Checks = pg::Vector<const char *>;

struct Belongings {
    struct Grants {
        const char *column;
        Acl *list;
    };

    pg::Vector<const char *> statements;
    pg::Vector<const char *> policies;
    Checks checks;
    pg::Vector<Grants> grants;
    pg::Vector<pg::Aside> users;
    bool has_readers = false;
};

/// Both run as the table.
Belongings set_belongings_aside(Oid table, const Bitmapset *columns);
void take_belongings_back(Oid table, const Belongings &belongings);

void add_checks(const Definition &definition, const Checks &checks);

/// Statements that give the columns of `to` the storage, compression and statistics settings of their namesakes.
pg::Vector<const char *> column_settings(Oid table, Oid to, const Bitmapset *columns);
/// Runs each of them, unless it names something that went with a dropped column.
void run_where_possible(const pg::Vector<const char *> &statements);

} // namespace trickle::table
