#include "engine/storage/writer.hpp"

#include "feed/capture/capture.hpp"
#include "feed/capture/layout.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/trees/queries.hpp"
#include "pg/session/snapshots.hpp"

extern "C" {
#include "catalog/index.h"
}

namespace trickle::engine {

namespace {

/// The server's sets of columns have each column's number plus this, which on its own stands for the whole row.
constexpr int column_offset = -FirstLowInvalidHeapAttributeNumber;

ResultRelInfo *open_target(EState *estate, Oid table, Writer::Access access) {
    if (access == Writer::Access::ReadOnly) {
        ResultRelInfo *target = makeNode(ResultRelInfo);
        target->ri_RelationDesc = table_open(table, AccessShareLock);
        return target;
    }
    Relation relation = table_open(table, RowExclusiveLock);
    Query *query = pg::make_select();
    RangeTblEntry *entry = pg::add_table_entry(query, table, RowExclusiveLock);
    pg::permission_info(query, entry)->updatedCols =
        bms_add_range(nullptr, column_offset + 1, column_offset + RelationGetNumberOfAttributes(relation));
    table_close(relation, NoLock);

    estate->es_snapshot = GetActiveSnapshot();
    estate->es_output_cid = GetCurrentCommandId(true);
    pg::init_range_table(estate, query);
    ResultRelInfo *target = makeNode(ResultRelInfo);
    ExecInitResultRelation(estate, target, 1);
    ExecOpenIndices(target, false);

    // The internal triggers that serve no constraint keep users from writing here. This list is a copy.
    if (TriggerDesc *triggers = target->ri_TrigDesc) {
        Trigger *end =
            std::remove_if(triggers->triggers, triggers->triggers + triggers->numtriggers, [](const Trigger &trigger) {
                return trigger.tgisinternal && !OidIsValid(trigger.tgconstraint);
            });
        triggers->numtriggers = static_cast<int>(end - triggers->triggers);
    }
    return target;
}

RowShape shape_of(Relation table, pg::Vector<int> &positions) {
    pg::Vector<pg::ColumnType> types;
    for (Form_pg_attribute column : pg::live_columns(table)) {
        types.push_back(pg::ColumnType::of(column));
        positions.push_back(column->attnum - 1);
    }
    return RowShape(types.span());
}

std::span<const Trigger> triggers_of(Relation table) {
    return table->trigdesc ? std::span(table->trigdesc->triggers, table->trigdesc->numtriggers) : std::span<Trigger>();
}

} // namespace

bool is_referred_to(Relation table, Oid index) {
    return std::ranges::any_of(triggers_of(table), [&](const Trigger &trigger) {
        return trigger.tgconstrindid == index && RI_FKey_trigger_type(trigger.tgfoid) == RI_TRIGGER_PK;
    });
}

bool cascades_updates(Relation table, Oid index) {
    return std::ranges::any_of(triggers_of(table), [&](const Trigger &trigger) {
        return trigger.tgconstrindid == index && trigger.tgfoid == F_RI_FKEY_CASCADE_UPD;
    });
}

Writer::Writer(Oid table_oid, Access access)
    : access_(access), estate_(CreateExecutorState()), target_(open_target(estate_, table_oid, access)),
      recheck_(pg::make<EPQState>()), shape_(shape_of(table(), positions_)), stored_row_(shape_.size()),
      new_row_(shape_.size()), slot_(ExecInitExtraTupleSlot(estate_, RelationGetDescr(table()), &TTSOpsHeapTuple)) {
    if (access == Access::ReadOnly)
        return;
    pg::init_row_recheck(recheck_, estate_);
    AfterTriggerBeginQuery();
}

bool Writer::is_bare() const {
    const TupleConstr *constraints = RelationGetDescr(table())->constr;
    return target_->ri_NumIndices == 0 && !has_triggers() && (!constraints || constraints->num_check == 0) &&
           !OidIsValid(feed::layout_of(table()).segment);
}

Row Writer::row_in(TupleTableSlot *stored) const {
    Row whole = Row::of(stored);
    if (positions_.size() == stored->tts_tupleDescriptor->natts)
        return whole;
    for (int column = 0; column < positions_.size(); column++)
        stored_row_.set(column, whole.values[positions_[column]], whole.nulls[positions_[column]]);
    return stored_row_;
}

/// Fires the statement's BEFORE triggers the first time, so that a refresh which only inserts is only an INSERT.
TransitionCaptureState *Writer::begin(Command command) {
    ResetPerTupleExprContext(estate_);
    if (!commands_[command])
        pg::in_context(estate_->es_query_cxt, [&] {
            constexpr CmdType types[] = {CMD_INSERT, CMD_UPDATE, CMD_DELETE};
            constexpr std::array fire_before = {ExecBSInsertTriggers, ExecBSUpdateTriggers, ExecBSDeleteTriggers};
            commands_[command] =
                MakeTransitionCaptureState(target_->ri_TrigDesc, RelationGetRelid(table()), types[command]);
            if (has_triggers())
                fire_before[command](estate_, target_);
        });
    return *commands_[command];
}

/// Of the row that has just been written. Returns the indexes of deferrable constraints, which triggers check.
List *Writer::note_collisions(Command command, List *indexes) {
    for (int i = 0; indexes != NIL && i < target_->ri_NumIndices; i++)
        if (Relation index = target_->ri_IndexRelationDescs[i];
            index->rd_index->indimmediate && list_member_oid(indexes, RelationGetRelid(index))) {
            // The second cascade would take along the rows that the first has moved.
            if (command == update_command && cascades_updates(table(), RelationGetRelid(index)))
                ereport(ERROR, errcode(ERRCODE_UNIQUE_VIOLATION),
                        errmsg("a row of stream table \"%s\" takes a value that another still has in index \"%s\"",
                               RelationGetRelationName(table()), RelationGetRelationName(index)),
                        errdetail("Either the value is a duplicate, or rows swap values, which a foreign key with ON "
                                  "UPDATE CASCADE cannot follow."),
                        errhint("To swap them, give one row a third value first, and refresh after each step."));
            pg::in_context(estate_->es_query_cxt, [&] { collisions_.push_back({slot_->tts_tid, i}); });
            indexes = list_delete_oid(indexes, RelationGetRelid(index));
        }
    return indexes;
}

void Writer::recheck(Collision collision) {
    ResetPerTupleExprContext(estate_);
    TupleTableSlot *row = GetPerTupleExprContext(estate_)->ecxt_scantuple = ExecGetReturningSlot(estate_, target_);
    if (!table_tuple_fetch_row_version(table(), &collision.row, SnapshotSelf, row))
        return;
    Relation index = target_->ri_IndexRelationDescs[collision.index];
    IndexInfo *info = target_->ri_IndexRelationInfo[collision.index];
    Datum values[INDEX_MAX_KEYS];
    bool nulls[INDEX_MAX_KEYS];
    FormIndexDatum(info, row, estate_, values, nulls);
    if (info->ii_ExclusionOps)
        check_exclusion_constraint(table(), index, info, &collision.row, values, nulls, estate_, false);
    else
        index_insert(index, values, nulls, &collision.row, table(), UNIQUE_CHECK_EXISTING, false, info);
}

TupleTableSlot *Writer::fill_slot(Row row) {
    shape_.normalize(row, new_row_.values, new_row_.nulls);
    ExecClearTuple(slot_);
    std::fill_n(slot_->tts_isnull, slot_->tts_tupleDescriptor->natts, true);
    for (int column = 0; column < positions_.size(); column++) {
        slot_->tts_values[positions_[column]] = new_row_.values[column];
        slot_->tts_isnull[positions_[column]] = new_row_.nulls[column];
    }
    return ExecStoreVirtualTuple(slot_);
}

void Writer::require_unchanged(bool is_kept, Row row) const {
    if (!is_kept || (row.values && !shape_.same(row, row_in(slot_))))
        ereport(ERROR, errcode(ERRCODE_TRIGGERED_ACTION_EXCEPTION),
                errmsg("a trigger changed or skipped a row of stream table \"%s\"", RelationGetRelationName(table())),
                errhint("A stream table must equal its query. Make the trigger return the row as it is."));
}

void Writer::insert(Row row) {
    TransitionCaptureState *transition = begin(insert_command);
    fill_slot(row);
    if (target_->ri_TrigDesc && target_->ri_TrigDesc->trig_insert_before_row)
        require_unchanged(ExecBRInsertTriggers(estate_, target_, slot_), new_row_);
    if (RelationGetDescr(table())->constr)
        ExecConstraints(target_, slot_, estate_);
    feed::record(table(), core::Operation::Insert, nullptr, slot_);
    table_tuple_insert(table(), slot_, estate_->es_output_cid, insert_options_, nullptr);
    List *to_recheck = target_->ri_NumIndices > 0
                           ? note_collisions(insert_command, pg::insert_index_entries(target_, slot_, estate_))
                           : NIL;
    ExecARInsertTriggers(estate_, target_, slot_, to_recheck, transition);
    counts_.inserted++;
}

void Writer::update(TupleTableSlot *stored, Row row) {
    TransitionCaptureState *transition = begin(update_command);
    fill_slot(row);
    if (target_->ri_TrigDesc && target_->ri_TrigDesc->trig_update_before_row)
        require_unchanged(pg::fire_before_update(estate_, recheck_, target_, &stored->tts_tid, slot_), new_row_);
    if (RelationGetDescr(table())->constr)
        ExecConstraints(target_, slot_, estate_);
    feed::record(table(), core::Operation::Update, stored, slot_);
    List *to_recheck = note_collisions(update_command, pg::update_row(target_, &stored->tts_tid, slot_, estate_));
    ExecARUpdateTriggers(estate_, target_, nullptr, nullptr, &stored->tts_tid, nullptr, slot_, to_recheck, transition,
                         false);
    counts_.inserted++;
    counts_.deleted++;
}

void Writer::remove(TupleTableSlot *stored) {
    TransitionCaptureState *transition = begin(delete_command);
    if (target_->ri_TrigDesc && target_->ri_TrigDesc->trig_delete_before_row)
        require_unchanged(pg::fire_before_delete(estate_, recheck_, target_, &stored->tts_tid), {});
    feed::record(table(), core::Operation::Delete, stored, nullptr);
    simple_table_tuple_delete(table(), &stored->tts_tid, estate_->es_snapshot);
    ExecARDeleteTriggers(estate_, target_, &stored->tts_tid, nullptr, transition, false);
    counts_.deleted++;
}

void Writer::replace(TupleTableSlot *stored, std::optional<Row> row) {
    if (stored && row)
        update(stored, *row);
    else if (stored)
        remove(stored);
    else if (row)
        insert(*row);
}

RowCounts Writer::finish() {
    if (access_ == Access::ReadOnly) {
        ExecResetTupleTable(estate_->es_tupleTable, false);
        table_close(table(), NoLock);
        FreeExecutorState(estate_);
        return {};
    }
    for (Collision collision : collisions_) {
        CHECK_FOR_INTERRUPTS();
        recheck(collision);
    }
    constexpr std::array fire_after = {ExecASInsertTriggers, ExecASUpdateTriggers, ExecASDeleteTriggers};
    for (Command command : {delete_command, update_command, insert_command})
        if (commands_[command])
            fire_after[command](estate_, target_, *commands_[command]);
    AfterTriggerEndQuery(estate_);
    EvalPlanQualEnd(recheck_);
    ExecResetTupleTable(estate_->es_tupleTable, false);
    ExecCloseResultRelations(estate_);
    ExecCloseRangeTableRelations(estate_);
    FreeExecutorState(estate_);
    pg::see_own_writes();
    return counts_;
}

} // namespace trickle::engine
