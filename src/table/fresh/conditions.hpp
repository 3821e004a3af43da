// The reader's conditions that may be applied ahead of all others, and as the table's owner: those that compare one
// column with a value by a built-in order. They cannot fail, so they tell nobody anything of a row that they reject.
#pragma once

#include "pg/trees/nodes.hpp"

namespace trickle::table {

class ScanConditions {
  public:
    ScanConditions() = default;
    /// `columns` has the number of each of the table's columns.
    ScanConditions(ScanState *scan, const pg::Vector<int> &columns);

    /// With their present values as constants, and Vars that count the columns from 1. `with_varying` adds those whose
    /// values can differ from one scan to the next.
    List *now(bool with_varying) const;
    bool is_made() const { return context_ != nullptr; }
    bool has_varying() const { return std::ranges::any_of(all_, &Condition::is_varying); }
    /// One of those that is an equality which can be hashed, as now() gives it. Null if there is none.
    const OpExpr *varying_equality() const;

  private:
    struct Condition {
        /// It has the column first.
        Node *test;
        ExprState *value;
        bool is_varying;
    };
    Node *bound(const Condition &condition) const;

    ExprContext *context_ = nullptr;
    pg::Vector<Condition> all_;
};

/// Whether they divide by a column, parse one, or give one to a user's function.
bool may_fail_on_some_rows(List *conditions);

} // namespace trickle::table
