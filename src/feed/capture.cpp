#include "feed/capture.hpp"

#include "core/hash.hpp"
#include "feed/pending.hpp"
#include "pg/ddl.hpp"
#include "pg/values.hpp"

namespace trickle::feed {

namespace {

constexpr const char *trigger_function = "capture";
/// Two rows of this size still fit in one allocation. A larger one is recorded as a change without its values.
constexpr Size max_row_size = Size{256} * 1024 * 1024;
constexpr std::size_t usual_max_columns = 32;

/// The subscribed values of a row, pointing into the row where they can.
class RowValues {
  public:
    /// A null `row` has no values.
    RowValues(const Layout &layout, TupleTableSlot *row) {
        if (row == nullptr)
            return;
        std::size_t count = layout.columns.size();
        bool is_usual = count <= usual_max_columns;
        auto *values = is_usual ? reinterpret_cast<core::Value *>(value_room_) : pg::make_array<core::Value>(count);
        Datum *scratch = is_usual ? scratch_ : pg::make_array<Datum>(count);
        for (std::size_t i = 0; i < count; i++) {
            int index = layout.columns[i].number - 1;
            bool by_value = TupleDescAttr(row->tts_tupleDescriptor, index)->attbyval;
            values[i] = row->tts_isnull[index]
                            ? core::Value()
                            : pg::image(row->tts_values[index], layout.columns[i].length, by_value, scratch[i]);
        }
        values_ = {values, count};
    }

    std::span<const core::Value> get() const { return values_; }

  private:
    std::span<const core::Value> values_;
    // Left uninitialised: this is built once or twice for each row that anyone writes.
    alignas(core::Value) char value_room_[usual_max_columns * sizeof(core::Value)];
    Datum scratch_[usual_max_columns];
};

/// Compares as stored, so that a large value which the UPDATE left alone is not even fetched.
bool same_values(const Layout &layout, TupleTableSlot *a, TupleTableSlot *b) {
    return std::all_of(layout.columns.begin(), layout.columns.end(), [&](const core::Column &column) {
        int index = column.number - 1;
        if (a->tts_isnull[index] || b->tts_isnull[index])
            return a->tts_isnull[index] == b->tts_isnull[index];
        bool by_value = TupleDescAttr(a->tts_tupleDescriptor, index)->attbyval;
        return datumIsEqual(a->tts_values[index], b->tts_values[index], by_value, column.length);
    });
}

TransactionId trigger_version(Oid trigger) {
    Relation catalog = table_open(TriggerRelationId, AccessShareLock);
    ScanKeyData key;
    ScanKeyInit(&key, Anum_pg_trigger_oid, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(trigger));
    SysScanDesc scan = systable_beginscan(catalog, TriggerOidIndexId, true, nullptr, 1, &key);
    HeapTuple tuple = systable_getnext(scan);
    TransactionId version = tuple ? HeapTupleHeaderGetRawXmin(tuple->t_data) : InvalidTransactionId;
    systable_endscan(scan);
    table_close(catalog, AccessShareLock);
    return version;
}

} // namespace

void record(Relation source, core::Operation operation, TupleTableSlot *old_row, TupleTableSlot *new_row) {
    const Layout &layout = layout_of(source);
    if (!OidIsValid(layout.buffer))
        return;
    for (TupleTableSlot *row : {old_row, new_row})
        if (row && !layout.columns.empty())
            slot_getsomeattrs(row, layout.columns.back().number);
    if (operation == core::Operation::Update && same_values(layout, old_row, new_row))
        return;

    RowValues old_values(layout, old_row), new_values(layout, new_row);
    Size old_size = core::row_size_bound(old_values.get()), new_size = core::row_size_bound(new_values.get());
    if (std::max(old_size, new_size) > max_row_size) {
        record(source, core::Operation::Oversized, nullptr, nullptr);
        return;
    }
    char usual_room[1024];
    Size size = 1 + old_size + new_size;
    char *change = size <= sizeof usual_room ? usual_room : static_cast<char *>(palloc(size));
    char *end = change;
    *end++ = static_cast<char>(operation);
    if (old_row)
        end = core::write_row(end, layout.columns, old_values.get());
    if (new_row)
        end = core::write_row(end, layout.columns, new_values.get());
    enqueue(layout, {change, end});
}

void add_capture_triggers(Oid source) {
    constexpr int16 row_events = TRIGGER_TYPE_INSERT | TRIGGER_TYPE_UPDATE | TRIGGER_TYPE_DELETE;
    pg::create_trigger(source, trigger_function, TRIGGER_TYPE_AFTER, row_events, true);
    pg::create_trigger(source, trigger_function, TRIGGER_TYPE_AFTER, TRIGGER_TYPE_TRUNCATE, false);
}

void drop_capture_triggers(Relation source) {
    for (const Trigger &trigger : pg::find_triggers(source, trigger_function))
        pg::drop_object(TriggerRelationId, trigger.tgoid);
}

uint64 capture_trigger_stamp(Relation source) {
    pg::Vector<Trigger> triggers = pg::find_triggers(source, trigger_function);
    core::Digest stamp;
    for (const Trigger &trigger : triggers) {
        if (trigger.tgenabled != TRIGGER_FIRES_ALWAYS)
            return 0;
        stamp.add(trigger.tgoid);
        stamp.add(trigger_version(trigger.tgoid));
    }
    return triggers.size() == 2 ? stamp.value() : 0;
}

void require_captured(Oid source) {
    if (!AfterTriggerPendingOnRel(source))
        return;
    // Between statements, what is pending is a deferred constraint of the user's, never our capture. Within one,
    // the table is open, or a trigger is running: a cascade closes its table before its rows are captured.
    Relation table = table_open(source, NoLock);
    bool is_open = table->rd_refcnt > 1;
    table_close(table, NoLock);
    if (is_open || DatumGetInt32(OidFunctionCall0(F_PG_TRIGGER_DEPTH)) > 0)
        ereport(ERROR, errcode(ERRCODE_OBJECT_IN_USE),
                errmsg("cannot refresh a stream table while a statement is changing its source \"%s\"",
                       get_rel_name(source)),
                errhint("Refresh in a statement of its own, after the change."));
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
