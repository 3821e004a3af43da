#pragma once

#include "engine/rows.hpp"

namespace trickle::engine {

/// An updated row counts once in each.
struct RowCounts {
    int64 inserted = 0;
    int64 deleted = 0;

    void operator+=(RowCounts other) {
        inserted += other.inserted;
        deleted += other.deleted;
    }
};

/// Whether a foreign key refers to the table's unique index.
bool is_referred_to(Relation table, Oid index);
/// Whether one does so with ON UPDATE CASCADE.
bool cascades_updates(Relation table, Oid index);

/// Changes a table as a statement would, so that its indexes, constraints and triggers all hold, and records
/// each change in the table's feed. Rows leave out the table's dropped columns. Unique and exclusion constraints have
/// to hold only at the end, so rows can swap values, unless a foreign key cascades those.
class Writer {
  public:
    enum class Access { Write, ReadOnly };
    /// One that is read-only serves only to look rows up.
    explicit Writer(Oid table, Access access = Access::Write);

    Relation table() const { return target_->ri_RelationDesc; }
    const RowShape &shape() const { return shape_; }
    bool has_triggers() const { return target_->ri_TrigDesc && target_->ri_TrigDesc->numtriggers > 0; }
    /// Whether writing runs no code but ours, which makes it safe in parallel mode.
    bool is_bare() const;

    /// For a stored row. It lasts until finish().
    TupleTableSlot *make_slot() const { return table_slot_create(table(), &estate_->es_tupleTable); }
    /// Valid until the next call.
    Row row_in(TupleTableSlot *stored) const;

    /// From now on every snapshot sees the rows that it inserts, even if they are rolled back.
    void freeze() { insert_options_ = TABLE_INSERT_FROZEN; }

    void insert(Row row);
    void update(TupleTableSlot *stored, Row row);
    void remove(TupleTableSlot *stored);
    /// Inserts, updates or removes, according to which of the two there are.
    void replace(TupleTableSlot *stored, std::optional<Row> row);
    /// Removes each row that the active snapshot sees and `is_unwanted(stored)`.
    template <class IsUnwanted>
    void remove_if(IsUnwanted is_unwanted) {
        TupleTableSlot *stored = make_slot();
        TableScanDesc scan = table_beginscan(table(), estate_->es_snapshot, 0, nullptr);
        MemoryContext row_context = pg::make_context("trickle row", estate_->es_query_cxt);
        while (table_scan_getnextslot(scan, ForwardScanDirection, stored)) {
            CHECK_FOR_INTERRUPTS();
            pg::in_context(row_context, [&] {
                if (is_unwanted(stored))
                    remove(stored);
            });
            MemoryContextReset(row_context);
        }
        table_endscan(scan);
    }

    /// Checks those constraints, and fires the triggers that wait for the end of the statement.
    RowCounts finish();

  private:
    enum Command { insert_command, update_command, delete_command, command_count };

    /// A row that collided with another in an index when it was written.
    struct Collision {
        ItemPointerData row;
        int index;
    };

    TransitionCaptureState *begin(Command command);
    List *note_collisions(Command command, List *indexes);
    void recheck(Collision collision);
    TupleTableSlot *fill_slot(Row row);
    void require_unchanged(bool is_kept, Row row) const;

    Access access_;
    EState *estate_;
    ResultRelInfo *target_;
    EPQState *recheck_;
    /// The table's column for each of a row's, counted from 0.
    pg::Vector<int> positions_;
    RowShape shape_;
    RowBuffer stored_row_;
    RowBuffer new_row_;
    TupleTableSlot *slot_;
    std::array<std::optional<TransitionCaptureState *>, command_count> commands_ = {};
    pg::Vector<Collision> collisions_;
    RowCounts counts_;
    int insert_options_ = 0;
};

} // namespace trickle::engine
