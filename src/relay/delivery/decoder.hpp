// Turning the changes in batches into what one group gets of them.
#pragma once

#include "core/changes/batch.hpp"
#include "relay/delivery/change.hpp"
#include "pg/values/json_values.hpp"
#include "relay/groups/condition.hpp"
#include "relay/partitions/router.hpp"

namespace trickle::relay {

/// For one leaf under one shape.
class Decoder {
  public:
    /// What it keeps goes in the current context. A snapshot's rows come whichever operations the group selects.
    Decoder(const Table &table, const Leaf &leaf, const Choice &choice, const Standing &standing, Router &router,
            bool is_snapshot);

    enum class Outcome {
        /// The group does not want the change.
        Unwanted,
        Whole,
        /// Some of its columns are DECODE_FAILED.
        Failed,
        /// Whether the group wants it cannot be told.
        Undecided,
    };

    /// Reads the rows of the change whose operation `batch` has just read, and fills the fields from `relation` on.
    Outcome decode(core::BatchReader &batch, core::Operation operation, Change &change);

    /// Whether the change concerns the reader's partitions. That is much quicker to tell than to decode it.
    bool is_in_share(core::BatchReader batch, core::Operation operation);

    /// Like decode(), in Form::Cells, which has every row and column whatever the group has chosen.
    void decode_cells(core::BatchReader &batch, core::Operation operation, Change &change);

    bool wants(Op op) const { return ops_[static_cast<int>(op)]; }
    const Table &table() const { return table_; }
    Datum relation() const { return relation_; }
    /// After Outcome::Failed or Undecided.
    const char *failure() const { return failure_; }

  private:
    enum class State { Present, JsonNull, JsonText, NotPublished, OldUnavailable, UnchangedToast, Failed };

    struct Field {
        const Column *column;
        /// Its number in the leaf.
        AttrNumber number;
        JsonbValue name;
        Datum name_text;
        bool is_wanted;
        bool is_key;
        /// The rest follows the batch. The index is negative if it lacks the column.
        int index;
        pg::JsonType *type;
        /// The batch's values can be taken for values of the column's type.
        bool fits = false;
        /// Or else this makes them such, if the transaction has gone on to widen the column.
        PGFunction widen = nullptr;
        /// The batch has the column's name, and none of its values.
        bool is_omitted = false;
        /// Where the batch has its values as JSON too. Negative if it does not.
        int look_index = -1;
    };

    /// One row of the change.
    struct Side {
        core::Value *values = nullptr;
        const core::Gap *gaps = nullptr;

        core::Gap gap(const Field &field) const {
            return gaps && field.index >= 0 ? gaps[field.index] : core::Gap::None;
        }
    };

    void follow(const core::BatchReader &batch);
    std::pair<Side, Side> read_rows(core::BatchReader &batch, core::Operation operation);
    /// The value's JSON from when it was written, or else the type by which to make that. It may have neither.
    struct Look {
        core::Value json;
        pg::JsonType *type;
    };

    static Look look_of(const Field &field, const Side &side);
    static Cell cell_of(const Field &field, const Side &side);
    State convert(const Field &field, const Side &side, JsonbValue &value);
    State take_look(const Field &field, core::Value look, JsonbValue &value);
    State convert_with_care(const Field &field, pg::JsonType &type, core::Value image, JsonbValue &value);
    State fail(const Field &field, const char *reason);
    const Field *field_of(const Column *column) const;
    void prepare_condition(const Group &group);
    std::optional<uint64> partition_hash(const Side &side);
    /// Of the old row and the new. One that is missing or unknown is taken to be the other.
    std::array<std::optional<uint64>, 2> partition_hashes(const Side &old_row, const Side &new_row);
    std::optional<bool> has_wanted_key(const Side &side);
    bool take_value(const Var &column, const Field *field, const Side &side, Datum &value, bool &is_null);
    std::optional<bool> meets_condition(const Side &side);
    bool select_rows(Side &old_row, Side &new_row);
    static std::optional<bool> is_unchanged(const Field &field, const Side &old_row, const Side &new_row);
    std::optional<pg::Vector<Datum>> changed_columns(const Side &old_row, const Side &new_row) const;
    void fill(const Side &side, Change::Field row, bool gives_key, Change &change);

    const Table &table_;
    const Leaf &leaf_;
    Choice choice_;
    Router &router_;
    std::array<bool, std::size(op_names)> ops_;
    /// If the choice has a condition, one of these two is set.
    const Condition *condition_ = nullptr;
    const char *condition_error_ = nullptr;
    /// For each of its columns. Null for one that the table lacks.
    pg::Vector<const Field *> condition_fields_;
    pg::Vector<const Field *> partition_fields_;
    MemoryContext context_ = CurrentMemoryContext;
    Datum relation_;
    Datum no_states_;
    /// In the table's order, and in jsonb's.
    pg::Vector<Field> fields_;
    pg::Vector<const Field *> sorted_;
    std::optional<std::string_view> layout_;

    // Of the change at hand.
    core::Value *values_ = nullptr;
    State *states_;
    JsonbPair *members_;
    JsonbPair *key_members_;
    Size room_ = 0;
    const char *failure_ = nullptr;
    bool is_undecided_ = false;
};

} // namespace trickle::relay
