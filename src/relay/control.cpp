#include "relay/control.hpp"

#include "core/hash.hpp"
#include "pg/locks.hpp"
#include "pg/process.hpp"

namespace trickle::relay {

Oid control_schema() {
    static Oid known_table = InvalidOid;
    if (!pg::exists(known_table))
        for (const pg::Row &row : pg::Catalog("control_table").select({}))
            known_table = row.oid(0);
    return get_rel_namespace(known_table);
}

int64 next_token(int64 previous) {
    return std::max(previous + 1, pg::now());
}

void lock_name(Oid parent, const char *name) {
    pg::lock(pg::Lock::Name, static_cast<Oid>(core::hash_bytes(name, parent)), ExclusiveLock);
}

} // namespace trickle::relay
