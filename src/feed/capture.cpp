#include "feed/capture.hpp"

#include "feed/encode.hpp"
#include "feed/pending.hpp"
#include "pg/triggers.hpp"

namespace trickle::feed {

namespace {

constexpr const char *trigger_function = "capture";

RowView view_of(const Layout &layout, TupleTableSlot *row) {
    if (row == nullptr)
        return {};
    if (!layout.columns.empty())
        slot_getsomeattrs(row, layout.columns.back().number);
    return {row->tts_values, row->tts_isnull};
}

} // namespace

void record(Relation source, core::Operation operation, TupleTableSlot *old_row, TupleTableSlot *new_row) {
    const Layout &layout = layout_of(source);
    if (OidIsValid(layout.segment))
        encode_change(layout, RelationGetDescr(source), operation, view_of(layout, old_row), view_of(layout, new_row),
                      enqueue);
}

uint64 add_capture_triggers(Oid source) {
    constexpr int16 row_events = TRIGGER_TYPE_INSERT | TRIGGER_TYPE_UPDATE | TRIGGER_TYPE_DELETE;
    pg::create_trigger(source, trigger_function, TRIGGER_TYPE_AFTER, row_events, true);
    pg::create_trigger(source, trigger_function, TRIGGER_TYPE_AFTER, TRIGGER_TYPE_TRUNCATE, false);
    return capture_trigger_stamp(source, nullptr);
}

void drop_capture_triggers(Oid source) {
    pg::drop_triggers(source, trigger_function);
}

uint64 capture_trigger_stamp(Oid source, Snapshot snapshot) {
    return pg::trigger_stamp(source, trigger_function, 2, snapshot);
}

bool has_written(Oid source) {
    return CheckRelationOidLockedByMe(source, RowExclusiveLock, false);
}

bool has_uncaptured_rows(Oid source) {
    if (!AfterTriggerPendingOnRel(source))
        return false;
    // Between statements, what is pending is a deferred constraint of the user's, never our capture. Within one,
    // the table is open, or a trigger is running: a cascade closes its table before its rows are captured.
    Relation table = table_open(source, NoLock);
    bool is_open = table->rd_refcnt > 1;
    table_close(table, NoLock);
    return is_open || DatumGetInt32(OidFunctionCall0(F_PG_TRIGGER_DEPTH)) > 0;
}

void require_captured(Oid source) {
    if (has_uncaptured_rows(source))
        ereport(ERROR, errcode(ERRCODE_OBJECT_IN_USE),
                errmsg("cannot refresh a stream table while a statement is changing its source \"%s\"",
                       get_rel_name(source)),
                errhint("Refresh in a statement of its own, after the change."));
    if (std::optional<Source> captured = has_written(source) ? find_source(source) : std::nullopt;
        captured && captured->method == Method::Wal)
        ereport(ERROR, errcode(ERRCODE_OBJECT_IN_USE),
                errmsg("cannot refresh a stream table in a transaction that has changed its source \"%s\"",
                       get_rel_name(source)),
                errdetail("That table is captured from the WAL, where a change shows only once it is committed."),
                errhint("Commit first, or call trickle.set_capture() with TRIGGER."));
}

} // namespace trickle::feed

TRICKLE_SQL_FUNCTION(trickle_capture) {
    using trickle::core::Operation;
    using trickle::feed::record;

    auto *event = reinterpret_cast<TriggerData *>(fcinfo->context);
    if (!CALLED_AS_TRIGGER(fcinfo) || !event->tg_trigger->tgisinternal)
        ereport(ERROR, errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED),
                errmsg("changes can be captured only by the extension's own triggers"));
    if (TRIGGER_FIRED_BY_INSERT(event->tg_event))
        record(event->tg_relation, Operation::Insert, nullptr, event->tg_trigslot);
    else if (TRIGGER_FIRED_BY_UPDATE(event->tg_event))
        record(event->tg_relation, Operation::Update, event->tg_trigslot, event->tg_newslot);
    else if (TRIGGER_FIRED_BY_DELETE(event->tg_event))
        record(event->tg_relation, Operation::Delete, event->tg_trigslot, nullptr);
    else
        record(event->tg_relation, Operation::Truncate, nullptr, nullptr);
    return PointerGetDatum(nullptr);
}
