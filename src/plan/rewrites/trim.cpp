#include "plan/rewrites/trim.hpp"

#include "plan/stages/block.hpp"

namespace trickle::plan {

namespace {

struct Reader {
    Block *block;
    int input;
};

pg::Vector<Reader> readers_of(const Stage *stage, const pg::Vector<Stage *> &stages) {
    pg::Vector<Reader> readers;
    for (const Stage *other : stages)
        for (Block *block : other->blocks())
            for (int i = 0; i < block->inputs.size(); i++)
                if (block->inputs[i].stage == stage)
                    readers.push_back({block, i});
    return readers;
}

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

bool can_index(const Stage &input, List *order) {
    return list_length(order) < INDEX_MAX_KEYS &&
           std::ranges::all_of(pg::each<SortGroupClause>(order), [&](const SortGroupClause *clause) {
               const TypeCacheEntry *type =
                   lookup_type_cache(input.columns[static_cast<int>(clause->tleSortGroupRef) - 1].type,
                                     TYPECACHE_LT_OPR | TYPECACHE_GT_OPR);
               return clause->sortop == type->lt_opr || clause->sortop == type->gt_opr;
           });
}

std::optional<Keyed::Top> find_top(const Stage &stage) {
    const Keyed &keyed = stage.keyed;
    bool ranks_only =
        list_length(keyed.query->windowClause) == 1 && !pg::any_node(keyed.query->targetList, [](Node *node, int) {
            Oid function = IsA(node, WindowFunc) ? castNode(WindowFunc, node)->winfnoid : F_ROW_NUMBER;
            return function != F_ROW_NUMBER && function != F_RANK_ && function != F_DENSE_RANK_;
        });
    List *order = ranks_only ? linitial_node(WindowClause, keyed.query->windowClause)->orderClause : NIL;
    for (OpExpr *comparison :
         pg::each<OpExpr>(ranks_only && can_index(stage.keyed_input(), order) ? keyed.filter : NIL)) {
        Oid function = window_function_in(keyed, get_leftop(comparison))->winfnoid;
        int strategy = pg::own_strategy(comparison->opno, INT8OID);
        const auto *bound = castNode(Const, get_rightop(comparison));
        if (function == F_DENSE_RANK_ || (function == F_RANK_ && !order) || strategy == 0 ||
            strategy > BTEqualStrategyNumber || bound->constisnull)
            continue;
        int64 count = bound->constlen == 8   ? DatumGetInt64(bound->constvalue)
                      : bound->constlen == 4 ? DatumGetInt32(bound->constvalue)
                                             : DatumGetInt16(bound->constvalue);
        return Keyed::Top{std::max<int64>(count, 0), function == F_RANK_, order};
    }
    return std::nullopt;
}

} // namespace

void trim(const pg::Vector<Stage *> &stages) {
    for (int number = stages.size() - 2; number >= 0; number--) {
        Stage &stage = *stages[number];
        pg::Vector<Reader> readers = readers_of(&stage, stages);
        if (stage.kind == Stage::Kind::Keyed) {
            take_over_filters(stage.keyed, readers);
            stage.keyed.top = find_top(stage);
        }
        Bitmapset *unread = bms_add_range(nullptr, 1, stage.columns.size());
        for (const Reader &reader : readers)
            unread = bms_del_members(unread, reader.block->columns_read(reader.input));

        for (Block &block : stage.kind == Stage::Kind::Linear ? stage.input : Linear())
            block.outputs = list_copy(block.outputs);
        Node *null = pg::ColumnType{BOOLOID}.null();
        for (int number_unread : pg::members(unread))
            if (stage.kind == Stage::Kind::Linear) {
                stage.columns[number_unread - 1] = {BOOLOID};
                for (Block &block : stage.input)
                    lfirst(list_nth_cell(block.outputs, number_unread - 1)) = null;
            } else if (stage.kind == Stage::Kind::Keyed && number_unread > stage.keyed.keys.size() &&
                       number_unread < stage.columns.size()) {
                stage.keyed.unread_columns = bms_add_member(stage.keyed.unread_columns, number_unread);
            }
    }
}

} // namespace trickle::plan
