#include "feed/capture/capture.hpp"

#include "feed/capture/encode.hpp"
#include "feed/capture/pending.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/ddl/triggers.hpp"

namespace trickle::feed {

namespace {

constexpr const char *trigger_function = "capture";

int running_writes = 0;
/// A statement that loads the library has begun unannounced.
const TimestampTz loading_statement = GetCurrentStatementStartTimestamp();

RowView view_of(const Layout &layout, TupleTableSlot *row) {
    if (row == nullptr)
        return {};
    if (layout.is_ordered)
        slot_getallattrs(row);
    else if (!layout.columns.empty())
        slot_getsomeattrs(row, layout.columns.back().number);
    return {row->tts_values, row->tts_isnull};
}

/// No call that the parser makes has a collation for a boolean result, so users cannot forge a change.
constexpr Oid seal = C_COLLATION_OID;

/// Triggers fire when their statement ends, after those of any statement that a user's trigger has run meanwhile.
/// Their WHEN condition is tested as each row is written or the table emptied, so that is where an ordered source is
/// captured.
Node *capture_condition(Oid table, int16 event) {
    auto position = [](int row, bool is_there) {
        return is_there ? pg::node(makeVar(row, SelfItemPointerAttributeNumber, TIDOID, -1, InvalidOid, 0))
                        : pg::ColumnType{TIDOID}.null();
    };
    List *arguments =
        list_make3(makeConst(OIDOID, -1, InvalidOid, sizeof table, table, false, true),
                   position(PRS2_OLD_VARNO, event == TRIGGER_TYPE_UPDATE || event == TRIGGER_TYPE_DELETE),
                   position(PRS2_NEW_VARNO, event == TRIGGER_TYPE_UPDATE || event == TRIGGER_TYPE_INSERT));
    return pg::node(makeFuncExpr(pg::find_function(pg::store_schema, "capture_at_once", {OIDOID, TIDOID, TIDOID}),
                                 BOOLOID, arguments, seal, InvalidOid, COERCE_EXPLICIT_CALL));
}

/// A row that this command has just written or replaced.
class StoredRow {
  public:
    StoredRow(Relation table, NullableDatum position) {
        if (position.isnull)
            return;
        HeapTupleData tuple = {.t_self = *reinterpret_cast<ItemPointer>(DatumGetPointer(position.value))};
        if (!heap_fetch(table, SnapshotAny, &tuple, &page_, false))
            elog(ERROR, "could not fetch a changed row of table \"%s\"", RelationGetRelationName(table));
        auto *values = pg::make_array<Datum>(RelationGetNumberOfAttributes(table));
        auto *nulls = pg::make_array<bool>(RelationGetNumberOfAttributes(table));
        heap_deform_tuple(&tuple, RelationGetDescr(table), values, nulls);
        view = {values, nulls};
    }

    void release() const {
        if (BufferIsValid(page_))
            ReleaseBuffer(page_);
    }

    RowView view;

  private:
    Buffer page_ = InvalidBuffer;
};

void capture_change(const Layout &layout, Relation source, core::Operation operation, RowView old_row,
                    RowView new_row) {
    if (layout.is_ordered && XLogLogicalInfoActive() && XactLastRecEnd != InvalidXLogRecPtr)
        place_sequence(XactLastRecEnd - 1);
    // A reader must find together the partitions that one statement truncates.
    if (EncodedChange change(layout, RelationGetDescr(source), operation, old_row, new_row); !change.is_void())
        (operation == core::Operation::Truncate ? enqueue_in_same_run : enqueue)(layout, change);
}

} // namespace

void record(Relation source, core::Operation operation, TupleTableSlot *old_row, TupleTableSlot *new_row) {
    if (const Layout &layout = layout_of(source); OidIsValid(layout.segment))
        capture_change(layout, source, operation, view_of(layout, old_row), view_of(layout, new_row));
}

uint64 add_capture_triggers(const Source &source, uint64 stamp) {
    Oid table = source.relation;
    drop_capture_triggers(table);
    constexpr int16 row_events = TRIGGER_TYPE_INSERT | TRIGGER_TYPE_UPDATE | TRIGGER_TYPE_DELETE;
    if (source.is_ordered)
        for (int16 event : {TRIGGER_TYPE_INSERT, TRIGGER_TYPE_UPDATE, TRIGGER_TYPE_DELETE})
            pg::create_trigger(table, trigger_function, TRIGGER_TYPE_AFTER, event, true,
                               capture_condition(table, event), stamp);
    else
        pg::create_trigger(table, trigger_function, TRIGGER_TYPE_AFTER, row_events, true, nullptr, stamp);
    pg::create_trigger(table, trigger_function, TRIGGER_TYPE_AFTER, TRIGGER_TYPE_TRUNCATE, false,
                       source.is_ordered ? capture_condition(table, TRIGGER_TYPE_TRUNCATE) : nullptr, stamp);
    return capture_trigger_stamp(table, nullptr);
}

void drop_capture_triggers(Oid source) {
    pg::drop_triggers(source, trigger_function);
}

uint64 capture_trigger_stamp(Oid source, Snapshot snapshot) {
    uint64 stamp = pg::trigger_stamp(source, trigger_function, 2, snapshot);
    return stamp != 0 ? stamp : pg::trigger_stamp(source, trigger_function, 4, snapshot);
}

bool has_written(Oid source) {
    return CheckRelationOidLockedByMe(source, RowExclusiveLock, false);
}

bool may_hide_truncate(Oid source) {
    Relation table = try_table_open(source, NoLock);
    if (table == nullptr)
        return false;
    bool is_new = table->rd_createSubid != InvalidSubTransactionId;
    table_close(table, NoLock);
    return is_new && find_source(source).value_or(Source{}).method == Method::Wal;
}

void begin_write(MemoryContext lifetime) {
    auto *end = pg::in_context(lifetime, [] { return pg::make<MemoryContextCallback>(); });
    end->func = [](void *) { running_writes--; };
    MemoryContextRegisterResetCallback(lifetime, end);
    running_writes++;
}

bool may_be_amid_write() {
    return running_writes > 0 || loading_statement == GetCurrentStatementStartTimestamp() || pg::is_in_trigger();
}

bool has_uncaptured_rows(Oid source) {
    if (!may_be_amid_write() || !AfterTriggerPendingOnRel(source))
        return false;
    // Between statements, what is pending is a deferred constraint of the user's, never our capture. Within one,
    // the table is open, or a trigger is running: a cascade closes its table before its rows are captured.
    Relation table = table_open(source, NoLock);
    bool is_open = table->rd_refcnt > 1;
    table_close(table, NoLock);
    return is_open || pg::is_in_trigger();
}

void require_captured(Oid source) {
    if (has_uncaptured_rows(source))
        ereport(ERROR, errcode(ERRCODE_OBJECT_IN_USE),
                errmsg("cannot catch up with table \"%s\" while a statement is changing it", get_rel_name(source)),
                errhint("Make this call in a statement of its own, after the change."));
    if (std::optional<Source> captured = has_written(source) ? find_source(source) : std::nullopt;
        captured && captured->method == Method::Wal)
        ereport(ERROR, errcode(ERRCODE_OBJECT_IN_USE),
                errmsg("cannot catch up with table \"%s\" in a transaction that has changed it", get_rel_name(source)),
                errdetail("That table is captured from the WAL, where a change shows only once it is committed."),
                errhint("Commit first, or call trickle.set_capture() with TRIGGER."));
}

} // namespace trickle::feed

TRICKLE_ROW_FUNCTION(trickle_capture) {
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

TRICKLE_ROW_FUNCTION(trickle_capture_at_once) {
    using namespace trickle::feed;
    using trickle::core::Operation;
    enum { source, old_position, new_position };

    Node *call = fcinfo->flinfo->fn_expr;
    if (call == nullptr || !IsA(call, FuncExpr) || castNode(FuncExpr, call)->funccollid != seal)
        ereport(ERROR, errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED),
                errmsg("changes can be captured only by the extension's own triggers"));
    Relation table = RelationIdGetRelation(PG_GETARG_OID(source));
    if (const Layout &layout = layout_of(table); OidIsValid(layout.segment)) {
        StoredRow old_row(table, fcinfo->args[old_position]), new_row(table, fcinfo->args[new_position]);
        Operation operation = PG_ARGISNULL(old_position)
                                  ? (PG_ARGISNULL(new_position) ? Operation::Truncate : Operation::Insert)
                              : PG_ARGISNULL(new_position) ? Operation::Delete
                                                           : Operation::Update;
        capture_change(layout, table, operation, old_row.view, new_row.view);
        old_row.release();
        new_row.release();
    }
    RelationClose(table);
    PG_RETURN_BOOL(false);
}
