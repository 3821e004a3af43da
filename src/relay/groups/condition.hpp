// The option "where": a condition on a table's row.
//
// It runs as the stream's owner, whoever wrote it, so it may call only immutable functions of the server or of an
// extension. It is kept as a tree, which no rename of a column, a type or a label changes.
#pragma once

#include "pg/trees/formula.hpp"
#include "relay/schemas/shape.hpp"

namespace trickle::relay {

/// Its Vars have the table's column numbers. Raises if it is not sound.
Node *parse_row_condition(const char *text, const Table &table);

const char *condition_tree(Node *condition);
/// Null if there is none, or another major version of the server has made it.
Node *condition_from(const char *tree);

class Condition {
  public:
    explicit Condition(Node *condition);

    /// The columns that it reads, each once.
    std::span<Var *> columns() const { return columns_.span(); }
    /// Whether it is known never to raise.
    bool is_safe() const { return is_safe_; }
    /// For the values of those columns.
    bool holds(const Datum *values, const bool *nulls) const { return formula_->holds(values, nulls); }

  private:
    pg::Vector<Var *> columns_;
    pg::Formula *formula_;
    bool is_safe_;
};

} // namespace trickle::relay
