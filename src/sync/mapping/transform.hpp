// A user's SELECT over one row of a table. It sees the columns of the stream's shape, not those of the catalog.
#pragma once

#include "core/hash.hpp"
#include "pg/trees/nodes.hpp"
#include "relay/delivery/change.hpp"
#include "relay/schemas/shape.hpp"
#include "pg/values/json_values.hpp"

namespace trickle::sync {

/// A column of a target.
struct Output {
    const char *name;
    pg::ColumnType type;
    /// The index of the table's column that it is as it stands; else negative.
    int source;
};

/// False once its type has been dropped.
bool has_type(const relay::Column &column);
/// With the modifier and the collation that the column has now, if its type is still the same. Text if it has none.
pg::ColumnType type_of(const relay::Table &table, const relay::Column &column);

/// Until the enclosing run_as() ends, gives every setting that can change a row one value.
void pin_mapping_settings(const char *search_path);

/// Raises if the query calls a function whose owner lacks the current role's privileges. It evaluates nothing.
void require_trusted_functions(const char *query, const relay::Table &table);

class Transform {
  public:
    /// Raises unless the query is one whose result depends on the row alone. Call it as the role that it runs as.
    Transform(const char *query, const relay::Table &table);

    const pg::Vector<Output> &outputs() const { return outputs_; }
    /// Indexes of the table's columns.
    const pg::Vector<int> &inputs() const { return inputs_; }
    /// Of its text, its constants and the bodies of the users' functions that it calls itself. Any database gives the
    /// same.
    uint64 fingerprint() const { return digest_.value(); }
    /// Of all else in this database's catalog that its result rests on.
    uint64 foundations() const { return foundations_; }
    /// Of its collations' versions, and of what it only may rest on.
    uint64 surroundings() const { return surroundings_; }

    /// Whether the column has lost its type, so that the query gets its look as text.
    bool sees_as_text(int column) const { return typeless_.contains(column); }

    /// The enum members in the columns that it reads, with the labels that they had when the row was written.
    pg::Vector<pg::JsonType::Label> written_labels(const relay::Cell *row) const;

    /// These return false if its WHERE leaves the row out.
    bool takes(const relay::Cell *row);
    bool apply(const relay::Cell *row, relay::Cell *result);

  private:
    void note_uses(Node *node);
    relay::Cell evaluate(ExprState *expression);

    Oid role_ = GetUserId();
    /// For each column that the query sees, its index in the table.
    pg::Vector<int> visible_;
    pg::Vector<int> typeless_;
    pg::Vector<int> inputs_;
    /// Of the same columns.
    pg::Vector<pg::JsonType *> input_types_;
    pg::Vector<Output> outputs_;
    pg::Vector<ExprState *> expressions_;
    ExprState *filter_ = nullptr;
    ExprContext *context_ = CreateStandaloneExprContext();
    core::Digest digest_;
    uint64 foundations_ = 0;
    uint64 surroundings_ = 0;
};

} // namespace trickle::sync
