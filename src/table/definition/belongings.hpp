// What a column of a stream table keeps when it has to be dropped and added again: its indexes, its grants, and
// whatever reads it.
#pragma once

#include "pg/ddl/followers.hpp"

namespace trickle::table {

struct Belongings {
    pg::Vector<const char *> statements;
    pg::Vector<pg::Aside> users;
    bool has_readers = false;
};

/// Both run as the table.
Belongings set_belongings_aside(Oid table, const Bitmapset *columns);
void take_belongings_back(const Belongings &belongings);

} // namespace trickle::table
