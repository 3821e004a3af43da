// Objects that keep a query or a list of tables, and follow their tables through a migration: when another relation
// takes the name of one, and when a column has to change that the server would keep as it is for their sake.
#pragma once

#include "pg/trees/reanalysis.hpp"

namespace trickle::pg {

/// What an object has to follow.
struct Migration {
    Swaps swaps;
    /// The user's text, if that meant the object's query when the migration began.
    const char *words;
    /// The server's text as of then. It is there only if columns have changed.
    const char *text;
};

/// A kind of object.
struct Follower {
    const char *kind;
    Vector<Oid> (*users_of)(Oid relation);
    const char *(*name_of)(Oid object);
    /// Raises if the object cannot follow. It may have been dropped.
    void (*follow)(Oid object, const Migration &migration);
    /// Called before the command has locked the relation. Returns Migration::words.
    const char *(*prepare)(Oid object) = nullptr;

    // Only for a kind that leaves it to this module to see it through changes to columns.

    /// What depends on the columns.
    ObjectAddress (*holder_of)(Oid object) = nullptr;
    const Query *(*query_of)(Oid object) = nullptr;
};

/// Call both when the library is loaded, and the second after every layer has registered its handlers of DDL.
void add_follower(const Follower &follower);
void install_followers();

/// For views, of which it finds all.
extern const Follower view_follower;

struct Aside {
    const Follower *follower;
    Oid object;
    const char *words;
    const char *text;
};

/// Lets the columns be dropped or retyped under the objects that use them, and under plain views too.
Vector<Aside> set_users_aside(Oid table, const Bitmapset *columns);
/// Raises if one of them cannot follow.
void take_users_back(const Vector<Aside> &asides);

} // namespace trickle::pg
