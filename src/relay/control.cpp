#include "relay/control.hpp"

#include "pg/session/locks.hpp"
#include "pg/session/process.hpp"

namespace trickle::relay {

namespace {

const pg::Catalog<Oid> control_tables("control_table",
                                      [](Oid &row, pg::Columns &column) { column("control_table", row); });

} // namespace

Oid control_schema() {
    static Oid known_table = InvalidOid;
    if (!pg::exists(known_table))
        for (Oid table : control_tables.select({}))
            known_table = table;
    return get_rel_namespace(known_table);
}

} // namespace trickle::relay
