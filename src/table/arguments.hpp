#pragma once

#include "pg/session/arguments.hpp"

namespace trickle::table {

/// Whether the current role may read the table, or is a viewer.
bool may_watch(Oid table);

class Arguments : public pg::Arguments {
  public:
    using pg::Arguments::Arguments;

    /// A stream table that the current role owns.
    Oid own_stream_table(int number) const;
    /// One that it owns, or that it may pause and refresh as an operator.
    Oid operable_stream_table(int number) const;
    /// One that it may read, or may watch as a viewer.
    Oid readable_stream_table(int number) const;
    /// Whether the argument is given. Raises unless it then names the table.
    bool confirms(int number, Oid table) const;
};

} // namespace trickle::table
