#pragma once

#include "plan/clauses/planner.hpp"

namespace trickle::plan {

/// A value that a fold works out for each group.
struct Measure {
    Accumulation kind;
    /// An expression of the input's outputs. Nulls are skipped.
    Node *argument;
    Oid collation;
    pg::ColumnType type;
    const char *name;
    Statistic statistic = Statistic::Plain;
    /// If set, each value counts once in its group.
    SortGroupClause *distinct = nullptr;
    /// If set, the argument is an expression of these rows instead. They have the same keys, and only in groups that
    /// the input has.
    const Block *side = nullptr;

    static Measure count(Node *argument) { return {Accumulation::Count, argument, InvalidOid, {INT8OID}, "count"}; }
    static Measure sample(Node *value) {
        return {Accumulation::Sample, value, InvalidOid, pg::ColumnType::of(value), "value"};
    }
};

/// A stage with one row for each group of the rows: the keys, which are expressions of the outputs, then the measures.
Stage *fold_stage(const Frame &frame, const Linear &rows, List *keys, const pg::Vector<SortGroupClause *> &clauses,
                  const pg::Vector<Measure> &measures);
/// The same, with the first outputs as the keys.
Stage *fold_stage(const Frame &frame, const Linear &rows, const pg::Vector<SortGroupClause *> &clauses,
                  const pg::Vector<Measure> &measures);

/// A block of a fold's input for just the rows that give this output a value: its keys, then that value. A FILTER
/// becomes a condition, so that an index on the value can serve.
Block values_of(const Block &block, int keys, int output);

/// If the aggregate can be folded: adds its measures, and returns its value as an expression of them, in which
/// measure i is column i of input 1. Else null.
Node *fold_aggregate(const Aggref *aggregate, pg::Vector<Measure> &measures);

} // namespace trickle::plan
