#include "table/guard.hpp"

#include "pg/triggers.hpp"
#include "table/rule.hpp"

extern "C" {
#include "catalog/pg_inherits.h"
}

namespace trickle::table {

namespace {

constexpr const char *trigger_function = "refuse_write";

} // namespace

void guard(Oid table) {
    if (guard_stamp(table) != 0)
        return;
    pg::drop_triggers(table, trigger_function);
    pg::create_trigger(table, trigger_function, TRIGGER_TYPE_BEFORE,
                       TRIGGER_TYPE_INSERT | TRIGGER_TYPE_UPDATE | TRIGGER_TYPE_DELETE | TRIGGER_TYPE_TRUNCATE, false);
    tie_to_rule(table, true);
}

void unguard(Oid table) {
    pg::drop_triggers(table, trigger_function);
    tie_to_rule(table, false);
}

uint64 guard_stamp(Oid table) {
    return pg::trigger_stamp(table, trigger_function, 1);
}

void require_self_contained(Oid table) {
    if (!pg::is_permanent(table))
        ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
                errmsg("stream table \"%s\" cannot be unlogged", get_rel_name(table)),
                errhint("Leave it logged: a crash would empty it, but keep its place in the feed."));
    if (has_superclass(table) || find_inheritance_children(table, NoLock) != NIL)
        ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
                errmsg("stream table \"%s\" cannot be a partition, a parent or a child", get_rel_name(table)),
                errhint("Combine it with other tables in a view, with UNION ALL."));
}

} // namespace trickle::table

TRICKLE_SQL_FUNCTION(trickle_refuse_write) {
    if (!CALLED_AS_TRIGGER(fcinfo))
        ereport(ERROR, errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED),
                errmsg("function was not called as a trigger"));
    Relation table = reinterpret_cast<TriggerData *>(fcinfo->context)->tg_relation;
    ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
            errmsg("cannot change stream table \"%s\"", RelationGetRelationName(table)),
            errhint("Change the tables that its query reads."));
    PG_RETURN_NULL();
}
