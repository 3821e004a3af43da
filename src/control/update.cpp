// What the update script needs of the library.
#include "feed/buffers/buffer.hpp"
#include "pg/session/locks.hpp"
#include "relay/streams/definition.hpp"
#include "relay/streams/stream.hpp"
#include "table/definition/definition.hpp"
#include "table/definition/rule.hpp"
#include "pg/ddl/events.hpp"
#include "relay/groups/quarantine.hpp"
#include "core/hash.hpp"
#include "relay/groups/group.hpp"

namespace trickle::control {

// Until the update, a database has the event triggers of 0.1.0, which call these. One of them passes each event on.

TRICKLE_SQL_FUNCTION(trickle_follow_version) {
    pg::dispatch_ddl(fcinfo);
    PG_RETURN_NULL();
}

TRICKLE_SQL_FUNCTION(trickle_before_ddl) {
    PG_RETURN_NULL();
}

TRICKLE_SQL_FUNCTION(trickle_after_ddl) {
    PG_RETURN_NULL();
}

TRICKLE_SQL_FUNCTION(trickle_forget_dropped) {
    PG_RETURN_NULL();
}

TRICKLE_SQL_FUNCTION(trickle_follow_ddl) {
    PG_RETURN_NULL();
}

TRICKLE_SQL_FUNCTION(trickle_follow_rewrite) {
    PG_RETURN_NULL();
}

TRICKLE_SQL_FUNCTION(trickle_follow_drops) {
    PG_RETURN_NULL();
}

TRICKLE_SQL_FUNCTION(trickle_forget_live_queries) {
    PG_RETURN_NULL();
}

TRICKLE_SQL_FUNCTION(trickle_backlog) {
    PG_RETURN_NULL();
}

/// Writers take these in any order, and none of them is to be the victim of a deadlock with the update.
TRICKLE_SQL_FUNCTION(trickle_lock_for_update) {
    pg::Vector<pg::RelationLock> locks;
    for (Oid relation : pg::oid_array_items(PG_GETARG_DATUM(0)))
        locks.push_back({relation, AccessExclusiveLock, std::nullopt});
    pg::lock_together(locks.span());
    PG_RETURN_VOID();
}

/// Brings up to date what was made at run time: rules, the views of streams, and buffers. SQL also
/// lacks the hash that the quarantine needs.
TRICKLE_SQL_FUNCTION(trickle_update_objects) {
    // These are the users' objects, and are not to become members of the extension.
    creating_extension = false;
    for (const table::Definition &definition : table::all_definitions())
        if (pg::exists(definition.table))
            table::store_rule(definition.table, table::stored_query(definition.table));
    for (const relay::Stream &stream : relay::all_streams())
        if (pg::exists(stream.view))
            relay::refer_to_itself(stream.view);
    for (const feed::Source &source : feed::all_sources())
        for (Oid segment : source.segments)
            if (pg::exists(segment))
                feed::watch_segment(segment);
    for (const relay::Group &group : relay::all_groups())
        for (relay::Poison poison : group.handler ? relay::poisons_of(group.id) : pg::Vector<relay::Poison>()) {
            poison.name_hash = core::hash_bytes(relay::get_poison_row(group.id, poison.place).change_id);
            relay::store_poison(group.id, poison);
        }
    creating_extension = true;
    PG_RETURN_VOID();
}

} // namespace trickle::control
