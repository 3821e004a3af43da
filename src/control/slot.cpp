#include "feed/wal/slot.hpp"
#include "feed/capture/method.hpp"
#include "pg/session/arguments.hpp"
#include "audit/audit.hpp"
#include "pg/session/roles.hpp"
#include "table/refresh/refresh.hpp"

namespace trickle::control {

/// The decoder drops a slot that nobody wants, so this takes effect at commit, and loses only what cannot be decoded.
TRICKLE_SQL_FUNCTION(trickle_drop_slot) {
    table::require_writable("drop_slot()");
    pg::require_admin_role(pg::AdminRole::Admin, "drop the replication slot");
    pg::Arguments arguments(fcinfo);
    if (!feed::is_wal_wanted() &&
        std::ranges::count(feed::own_slots().span(), MyDatabaseId, &feed::OwnSlot::database) == 0)
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT), errmsg("this database has no replication slot of trickle's"),
                errhint("Only WAL capture has one."));
    if (strcmp(arguments.string(0), feed::slot_name()) != 0)
        arguments.refuse(0, "it is not the slot's name",
                         "Every table that is captured from the WAL would go back to triggers. To confirm it, give the "
                         "name from pg_replication_slots.");
    for (const feed::Source &source : feed::all_sources())
        if (source.wants_wal && pg::exists(source.relation))
            feed::set_method(source.relation, {&source.relation, 1}, feed::Method::Trigger);
    feed::ask_for_decoder();
    audit::record(fcinfo);
    PG_RETURN_VOID();
}

} // namespace trickle::control
