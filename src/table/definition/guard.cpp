#include "table/definition/guard.hpp"

#include "pg/ddl/triggers.hpp"
#include "pg/session/locks.hpp"
#include "table/definition/rule.hpp"
#include "table/rollups/partitioning.hpp"
#include "table/rollups/safeguards.hpp"
#include "pg/ddl/ddl.hpp"

extern "C" {
#include "catalog/pg_inherits.h"
}

namespace trickle::table {

namespace {

constexpr const char *refusing_function = "refuse_write", *skipping_function = "skip_write";
constexpr int16 row_events = TRIGGER_TYPE_INSERT | TRIGGER_TYPE_UPDATE | TRIGGER_TYPE_DELETE;

const TriggerData &trigger_call(FunctionCallInfo fcinfo) {
    if (!CALLED_AS_TRIGGER(fcinfo))
        ereport(ERROR, errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED),
                errmsg("function was not called as a trigger"));
    return *reinterpret_cast<TriggerData *>(fcinfo->context);
}

void refuse_writes(Oid table) {
    pg::drop_triggers(table, refusing_function);
    pg::create_trigger(table, refusing_function, TRIGGER_TYPE_BEFORE, row_events | TRIGGER_TYPE_TRUNCATE, false);
}

/// Rows are written to a partition by the order of its columns.
bool is_fit_partition(Oid partition, Oid table) {
    auto name = [](Form_pg_attribute column) { return std::string_view(NameStr(column->attname)); };
    return get_rel_relkind(partition) == RELKIND_RELATION && pg::is_permanent(partition) &&
           std::ranges::equal(pg::live_columns(partition), pg::live_columns(table), {}, name, name);
}

} // namespace

void guard(Oid table) {
    if (guard_stamp(table) == 0) {
        refuse_writes(table);
        tie_to_rule(table, true);
    }
    for (Oid partition : pg::children_of(table, nullptr))
        guard_partition(partition, table);
}

void guard_partition(Oid partition, Oid table) {
    if (guard_stamp(partition) != 0)
        return;
    if (!is_fit_partition(partition, table))
        ereport(
            ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
            errmsg("\"%s\" cannot be a partition of stream table \"%s\"", get_rel_name(partition), get_rel_name(table)),
            errhint("It must be an ordinary logged table, with the same columns in the same order."));
    refuse_writes(partition);
    if (ignores_writes(table))
        ignore_writes(partition, true);
}

void unguard(Oid table) {
    for (Oid partition : pg::children_of(table, nullptr))
        pg::drop_triggers(partition, refusing_function);
    pg::drop_triggers(table, refusing_function);
    ignore_writes(table, false);
    tie_to_rule(table, false);
}

void guard_all() {
    for (const Definition &definition : all_definitions())
        if (pg::exists(definition.table) && guard_stamp(definition.table) == 0) {
            pg::lock(pg::Lock::Refresh, definition.table, ExclusiveLock);
            guard(definition.table);
        }
}

uint64 guard_stamp(Oid table) {
    return pg::trigger_stamp(table, refusing_function, 1);
}

void ignore_writes(Oid table, bool ignores) {
    pg::drop_triggers(table, skipping_function);
    if (ignores)
        pg::create_trigger(table, skipping_function, TRIGGER_TYPE_BEFORE, row_events, true);
    for (Oid partition : pg::children_of(table, nullptr))
        ignore_writes(partition, ignores);
}

bool ignores_writes(Oid table) {
    return pg::trigger_stamp(table, skipping_function, 1) != 0;
}

void require_self_contained(Oid table) {
    if (!std::ranges::all_of(holders_of_rows(table), pg::is_permanent))
        ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
                errmsg("stream table \"%s\" cannot be unlogged", get_rel_name(table)),
                errhint("Leave it logged: a crash would empty it, but keep its place in the feed."));
    if (has_superclass(table) ||
        (!get_definition(table).partition_width && find_inheritance_children(table, NoLock) != NIL))
        ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
                errmsg("stream table \"%s\" cannot be a partition, a parent or a child", get_rel_name(table)),
                errhint("Combine it with other tables in a view, with UNION ALL."));
}

TRICKLE_SQL_FUNCTION(trickle_refuse_write) {
    const TriggerData &call = trigger_call(fcinfo);
    const char *name = RelationGetRelationName(call.tg_relation);
    Oid table = stream_table_of(RelationGetRelid(call.tg_relation));
    if (TRIGGER_FIRED_BY_TRUNCATE(call.tg_event) || !ignores_writes(RelationGetRelid(call.tg_relation)))
        ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE), errmsg("cannot change stream table \"%s\"", name),
                errhint("Change the tables that its query reads."));
    ereport(NOTICE, errmsg("stream table \"%s\" ignores writes while its triggers are disabled", name),
            find_definition(table).value_or(Definition{}).frozen ? errdetail("It takes only new rows that are frozen.")
                                                                 : 0);
    return PointerGetDatum(nullptr);
}

TRICKLE_SQL_FUNCTION(trickle_skip_write) {
    if (const TriggerData &call = trigger_call(fcinfo); TRIGGER_FIRED_BY_INSERT(call.tg_event))
        keep_if_frozen(call.tg_relation, call.tg_trigslot);
    return PointerGetDatum(nullptr);
}

} // namespace trickle::table
