#include "plan/rewrites/trim.hpp"

#include "plan/stages/block.hpp"
#include "plan/stages/calls.hpp"
#include "plan/stages/window.hpp"

namespace trickle::plan {

namespace {

/// A condition on just the reader's input, as if that were input 1; else null.
Node *own_condition(const Reader &reader, Node *condition) {
    bool is_own = has_own_var(condition) && !pg::any_node(condition, [&](Node *node, int) {
                      return IsA(node, SubLink) || (IsA(node, Var) && castNode(Var, node)->varno != reader.input + 1);
                  });
    if (!is_own || reader.block->inputs[reader.input].is_lookup)
        return nullptr;
    return pg::rewrite(
        condition, [&](Node *node) { return IsA(node, Var) ? moved(castNode(Var, node), -reader.input, 0) : nullptr; });
}

const WindowFunc *window_function_in(const Keyed &keyed, Node *column) {
    if (!IsA(column, Var))
        return nullptr;
    Expr *value = list_nth_node(TargetEntry, keyed.query->targetList, castNode(Var, column)->varattno - 1)->expr;
    return IsA(value, WindowFunc) ? castNode(WindowFunc, value) : nullptr;
}

/// Only comparisons of a window function with a constant, which cannot fail on a row that no reader would reach.
void take_over_filters(Keyed &keyed, const pg::Vector<Reader> &readers) {
    for (Node *condition : pg::each<Node>(list_copy(readers[0].block->conditions))) {
        Node *own = own_condition(readers[0], condition);
        auto find = [&](const Reader &reader) -> Node * {
            for (Node *other : pg::each<Node>(reader.block->conditions))
                if (equal(own_condition(reader, other), own))
                    return other;
            return nullptr;
        };
        if (!own || !is_opclause(own) || list_length(castNode(OpExpr, own)->args) != 2 ||
            !std::ranges::all_of(readers.span(), find))
            continue;
        Node *comparison = eval_const_expressions(nullptr, own);
        if (is_opclause(comparison) && IsA(get_leftop(comparison), Const) &&
            OidIsValid(get_commutator(castNode(OpExpr, comparison)->opno)))
            CommuteOpExpr(castNode(OpExpr, comparison));
        if (!is_opclause(comparison) || !window_function_in(keyed, get_leftop(comparison)) ||
            !IsA(get_rightop(comparison), Const))
            continue;
        keyed.filter = lappend(keyed.filter, comparison);
        for (const Reader &reader : readers)
            reader.block->conditions = list_delete_ptr(list_copy(reader.block->conditions), find(reader));
    }
}

std::optional<int64> upper_bound(const OpExpr *comparison) {
    int strategy = pg::own_strategy(comparison->opno, INT8OID);
    return strategy != 0 && strategy <= BTEqualStrategyNumber ? constant_integer(get_rightop(comparison))
                                                              : std::nullopt;
}

/// Has the readers of ranks take them from the window stage, and returns that.
Stage *use_window_stage(const Keyed &keyed, const pg::Vector<Reader> &readers) {
    auto *window = const_cast<Stage *>(keyed.in_order->inputs[0].stage);
    for (const Reader &reader : readers) {
        for (Node *condition : pg::each<Node>(keyed.filter))
            reader.block->conditions =
                lappend(reader.block->conditions, pg::rewrite(condition, [&](Node *node) {
                            return IsA(node, Var) ? moved(castNode(Var, node), reader.input, 0) : nullptr;
                        }));
        *reader.block = replace_vars(*reader.block, [&](const Var *var) {
            return var->varno == reader.input + 1
                       ? moved(castNode(Var, pg::nth(keyed.in_order->outputs, var->varattno - 1 - keyed.keys.size())),
                               reader.input, 0)
                       : nullptr;
        });
        reader.block->inputs[reader.input].stage = window;
    }
    return window;
}

/// The columns of a stage that could be nulls, counted from 1.
Bitmapset *spare_columns(const Stage &stage) {
    if (stage.kind == Stage::Kind::Linear)
        return bms_add_range(nullptr, 1, stage.columns.size());
    if (stage.kind == Stage::Kind::Keyed)
        return bms_add_range(nullptr, stage.keyed.keys.size() + 1, stage.columns.size() - 1);
    Bitmapset *spare = bms_add_range(nullptr, 1, stage.window.inputs);
    for (int argument : pg::members(stage.window.arguments))
        spare = bms_del_member(spare, argument + 1);
    for (const SortGroupClause *clause : pg::each<SortGroupClause>(stage.ordering.clauses))
        spare = bms_del_member(spare, column_of(clause) + 1);
    return spare;
}

std::optional<Keyed::Top> find_top(const Stage &stage) {
    const Keyed &keyed = stage.keyed;
    bool ranks_only =
        list_length(keyed.query->windowClause) == 1 && !pg::any_node(keyed.query->targetList, [](Node *node, int) {
            return IsA(node, WindowFunc) && !is_rank(castNode(WindowFunc, node));
        });
    List *order = ranks_only ? linitial_node(WindowClause, keyed.query->windowClause)->orderClause : NIL;
    for (OpExpr *comparison :
         pg::each<OpExpr>(ranks_only && can_index(stage.keyed_input().columns, order) ? keyed.filter : NIL)) {
        Oid function = window_function_in(keyed, get_leftop(comparison))->winfnoid;
        if (std::optional<int64> count = upper_bound(comparison);
            count && function != F_DENSE_RANK_ && (function != F_RANK_ || order))
            return Keyed::Top{std::max<int64>(*count, 0), function == F_RANK_, order};
    }
    return std::nullopt;
}

} // namespace

void trim(const pg::Vector<Stage *> &stages) {
    for (int number = stages.size() - 2; number >= 0; number--) {
        pg::Vector<Reader> readers = readers_of(stages[number], stages);
        if (Keyed &keyed = stages[number]->keyed; stages[number]->kind == Stage::Kind::Keyed && !readers.empty()) {
            take_over_filters(keyed, readers);
            keyed.top = find_top(*stages[number]);
            auto is_bound = [](const OpExpr *comparison) { return upper_bound(comparison).has_value(); };
            if (keyed.in_order && std::ranges::none_of(pg::each<OpExpr>(keyed.filter), is_bound))
                stages[number] = use_window_stage(keyed, readers);
        }

        Stage &stage = *stages[number];
        Bitmapset *unread = spare_columns(stage);
        for (const Reader &reader : readers)
            unread = bms_del_members(unread, reader.block->columns_read(reader.input));
        if (stage.kind == Stage::Kind::Keyed) {
            stage.keyed.unread_columns = unread;
            continue;
        }
        for (Block &block : stage.input)
            block.outputs = list_copy(block.outputs);
        for (int column : pg::members(unread)) {
            stage.columns[column - 1] = {BOOLOID};
            for (Block &block : stage.input)
                lfirst(list_nth_cell(block.outputs, column - 1)) = pg::ColumnType{BOOLOID}.null();
        }
    }
}

} // namespace trickle::plan
