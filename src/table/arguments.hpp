#pragma once

#include "pg/arguments.hpp"

namespace trickle::table {

class Arguments : public pg::Arguments {
  public:
    using pg::Arguments::Arguments;

    /// A stream table that the current role owns.
    Oid own_stream_table(int number) const;
    /// A stream table that the current role may read.
    Oid readable_stream_table(int number) const;
};

} // namespace trickle::table
