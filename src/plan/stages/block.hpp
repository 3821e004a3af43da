// Building and taking apart blocks.
#pragma once

#include "plan/circuit.hpp"

namespace trickle::plan {

/// A block that returns a stage's rows as they are.
Block scan_of(const Stage *stage);

/// A column of the first input, counted from 0, as projections and match conditions refer to it.
inline Node *column(const pg::Vector<pg::ColumnType> &types, int index) {
    return types[index].var(1, index + 1);
}
/// The column, counted from 0, that a SortGroupClause of a stage refers to.
inline int column_of(const void *clause) {
    return static_cast<int>(static_cast<const SortGroupClause *>(clause)->tleSortGroupRef) - 1;
}
/// Copies of such clauses for columns that are so much further on, or for the opposite order.
List *shifted(List *clauses, int by);
List *reversed(List *clauses);

/// A Var for each column of an input that has these types.
List *vars_for(std::span<const pg::ColumnType> types, int varno = 1);
pg::Vector<pg::ColumnType> types_of(const Linear &rows);

/// Puts `outputs` in the place of the columns that the expression refers to. Vars of enclosing queries stay.
Node *substitute(Node *expression, const List *outputs);
/// The rows with new outputs, which are expressions of their old ones.
Linear project(const Linear &rows, List *outputs);
/// The rows for which an expression of their outputs holds.
Linear filter(const Linear &rows, Node *condition);

List *expressions_of(const Input &input);

/// Copies an input, passing its expressions through `convert`.
template <class Convert>
Input convert_input(Input input, Convert convert) {
    auto convert_list = [&](List *list) { return reinterpret_cast<List *>(convert(pg::node(list))); };
    input.match = convert_list(input.match);
    input.sets = convert_list(input.sets);
    if (input.function) {
        RangeTblEntry *entry = input.function = pg::make<RangeTblEntry>(*input.function);
        entry->functions = convert_list(entry->functions);
        entry->values_lists = convert_list(entry->values_lists);
        entry->tablefunc = reinterpret_cast<TableFunc *>(convert(pg::node(entry->tablefunc)));
        entry->lateral = true;
    }
    return input;
}

/// Copies a block, with `replace(var)` in the place of each Var for which it returns something.
template <class Replace>
Block replace_vars(const Block &block, Replace replace) {
    auto convert = [&](Node *expression) {
        return pg::rewrite(expression,
                           [&](Node *node) { return IsA(node, Var) ? replace(castNode(Var, node)) : nullptr; });
    };
    Block copy{
        {}, castNode(List, convert(pg::node(block.conditions))), castNode(List, convert(pg::node(block.outputs)))};
    for (const Input &input : block.inputs)
        copy.inputs.push_back(convert_input(input, convert));
    return copy;
}

/// A plain copy of a Var, for another input or query level.
Node *moved(const Var *var, int added_varno, int added_levels);
/// The same for all the Vars of an expression that has no subqueries.
Node *moved_up(Node *expression, int added_levels);
/// Whether the expression has a Var of its own block, or of an enclosing query.
bool has_own_var(const void *expression);
bool has_outer_var(const void *expression);

/// Adds an input that repeats each row as often as an expression of the block says.
void repeat_rows(Block &block, Node *count);

/// Appends a condition to a list, one entry for each of the terms that it ANDs.
List *add_conditions(List *conditions, Node *condition);

/// Whether any block refers to a column of an enclosing query.
bool is_correlated(const Linear &linear);

/// Whether a table could have columns of these types.
bool can_store(std::span<const pg::ColumnType> columns);

struct Reader {
    const Stage *stage;
    Block *block;
    /// Counted from 0.
    int input;
};
pg::Vector<Reader> readers_of(const Stage *stage, const pg::Vector<Stage *> &stages);

/// A condition that equates two columns.
struct Equality {
    const OpExpr *comparison;
    const Var *left;
    const Var *right;
};
/// Each one appears both ways round.
pg::Vector<Equality> equalities(const List *conditions);

/// The sets of columns by which other inputs look up rows of this one, which is counted from 0, or scan a range.
pg::Vector<Bitmapset *> lookup_columns(const Block &block, int input);

} // namespace trickle::plan
