// The rewrites that never cost more.
#include "plan/tuning/tuner.hpp"

#include "plan/stages/block.hpp"
#include "plan/rewrites/prefilter.hpp"

extern "C" {
#include "optimizer/clauses.h"
}

namespace trickle::plan {

namespace {

/// The old state of a plain input has up to three rows for one that changed, and they multiply.
constexpr int max_simplified_joins = 3;

/// The columns of a stage, counted from 1, that are outputs of its input and by which its rows are independent.
Bitmapset *passed_columns(const Stage &stage) {
    Bitmapset *columns = bms_add_range(nullptr, 1, stage.fold.keys.size());
    for (const SortGroupClause *clause : pg::each<SortGroupClause>(stage.ordering.clauses).first(stage.ordering.keys))
        columns = stage.kind == Stage::Kind::Window ? bms_add_member(columns, column_of(clause) + 1) : columns;
    // A condition can tell apart the values of one group if they look different.
    for (int column : pg::members(columns))
        if (!pg::equal_means_identical(stage.columns[column - 1]))
            columns = bms_del_member(columns, column);
    return stage.kind == Stage::Kind::Linear ? bms_add_range(nullptr, 1, stage.columns.size()) : columns;
}

/// What a reader asks of those columns, or of others that it equates with them. Null if nothing.
Node *wanted_by(const Block &reader, int input, const Bitmapset *columns) {
    const Input &read = reader.inputs[input];
    pg::Vector<Twin> twins;
    for (int column : pg::members(columns))
        twins.append(twins_of(reader, input, column));
    List *wanted = NIL;
    for (Node *condition : pg::each<Node>(list_concat_copy(read.match, reader.conditions))) {
        // A row that a lookup finds keeps its padding away, whatever becomes of the pair.
        bool is_known = !read.is_lookup || list_member_ptr(read.match, condition) ||
                        !bms_is_member(input + 1, inputs_read(condition));
        Node *own = pg::rewrite(condition, [&](Node *node) -> Node * {
            if (!IsA(node, Var))
                return nullptr;
            const Twin *twin =
                std::ranges::find_if(twins, [&](const Twin &each) { return each.is(castNode(Var, node)); });
            is_known &= twin != twins.end();
            return is_known ? read.stage->columns[twin->column - 1].var(1, twin->column) : nullptr;
        });
        bool is_tie = !equalities(list_make1(condition)).empty();
        // A linear stage may be a security barrier.
        bool is_safe = read.stage->kind != Stage::Kind::Linear || !contain_leaked_vars(own);
        if (is_known && is_safe && !is_tie && has_own_var(own) && is_cheap_test_of(own, 1))
            pg::intern(wanted, own);
    }
    return wanted ? pg::all_of(wanted) : nullptr;
}

/// With or without a match, each row stays once.
void drop_unread_lookups(Block &block) {
    for (int varno = block.inputs.size(); varno > 1; varno--) {
        if (!block.inputs[varno - 1].is_lookup)
            continue;
        Block rest = {block.inputs.copy(), block.conditions, block.outputs};
        rest.inputs[varno - 1].match = NIL;
        if (!bms_is_empty(rest.columns_read(varno - 1)))
            continue;
        std::shift_left(rest.inputs.begin() + varno - 1, rest.inputs.end(), 1);
        rest.inputs.truncate(rest.inputs.size() - 1);
        block = replace_vars(rest, [&](const Var *var) { return var->varno > varno ? moved(var, -1, 0) : nullptr; });
    }
}

bool is_same_stage(const Stage &a, const Stage &b) {
    auto is_same_key = [](const SortGroupClause *one, const SortGroupClause *other) {
        return one->eqop == other->eqop;
    };
    return a.kind == b.kind && (a.kind == Stage::Kind::Linear || a.kind == Stage::Kind::Fold) &&
           std::ranges::equal(a.columns, b.columns) && std::ranges::equal(a.fold.keys, b.fold.keys, is_same_key) &&
           std::ranges::equal(a.fold.accumulators, b.fold.accumulators) &&
           std::ranges::equal(a.fold.columns, b.fold.columns) && std::ranges::equal(a.input, b.input, is_same_block);
}

} // namespace

bool is_same_block(const Block &a, const Block &b) {
    auto is_same_input = [](const Input &one, const Input &other) {
        return one.kind == other.kind && one.table == other.table && one.with_children == other.with_children &&
               one.stage == other.stage && one.is_lookup == other.is_lookup && equal(one.function, other.function) &&
               equal(one.subquery, other.subquery);
    };
    return std::ranges::equal(a.inputs, b.inputs, is_same_input) && equal(a.expressions(), b.expressions());
}

pg::Vector<Reader> tunable_readers(const Circuit &circuit, const Stage &stage) {
    pg::Vector<Reader> readers = readers_of(&stage, circuit.stages);
    return std::ranges::all_of(readers, [](const Reader &reader) { return is_tunable(*reader.stage); })
               ? readers
               : pg::Vector<Reader>();
}

pg::Vector<Twin> twins_of(const Block &block, int input, int column) {
    pg::ColumnType type = block.inputs[input].stage->columns[column - 1];
    pg::Vector<Twin> twins = {{input + 1, column, column}};
    if (!pg::equal_means_identical(type))
        return twins;
    // Only its own match ties a lookup to the rest, since the conditions see its padding.
    pg::Vector<Equality> ties = equalities(block.conditions);
    if (block.inputs[input].is_lookup) {
        ties.keep_if(
            [&](const Equality &tie) { return tie.left->varno != input + 1 && tie.right->varno != input + 1; });
        ties.append(equalities(block.inputs[input].match));
    }
    for (int i = 0; i < twins.size(); i++)
        for (const Equality &tie : ties)
            if (twins[i].is(tie.left) && tie.right->vartype == type.type && tie.right->varcollid == type.collation &&
                (tie.right->vartypmod == type.typmod || getBaseType(type.type) != BPCHAROID) &&
                tie.comparison->inputcollid == type.collation &&
                pg::own_strategy(tie.comparison->opno, type.type) == BTEqualStrategyNumber)
                twins.intern({tie.right->varno, tie.right->varattno, column});
    return twins;
}

void simplify_joins(Stage &stage) {
    for (Block &block : stage.input) {
        // What all the arms of an OR have in common may be a join's equality.
        List *conditions = NIL;
        for (Node *condition : pg::each<Node>(block.conditions))
            conditions = add_conditions(
                conditions,
                is_orclause(condition) ? pg::node(canonicalize_qual(pg::expr(pg::copy(condition)), false)) : condition);
        for (int i = block.inputs.size() - 1, joined = 0; i >= 0 && joined < max_simplified_joins; i--)
            if (Input &input = block.inputs[i];
                input.is_lookup && input.match && bms_is_member(i + 1, find_nonnullable_rels(pg::node(conditions)))) {
                conditions = list_concat(conditions, std::exchange(input.match, NIL));
                input.is_lookup = false;
                joined++;
            }
        block.conditions = conditions;
        drop_unread_lookups(block);
    }
}

void push_conditions(const Circuit &circuit, Stage &stage) {
    Bitmapset *columns = passed_columns(stage);
    List *wanted = NIL;
    for (const Reader &reader : tunable_readers(circuit, stage)) {
        Node *own = wanted_by(*reader.block, reader.input, columns);
        if (own == nullptr)
            return;
        pg::intern(wanted, own);
    }
    if (wanted)
        stage.input = filter(stage.input, pg::any_of(wanted));
}

void merge_equal_stages(const Circuit &circuit) {
    pg::Vector<const Stage *> kept;
    for (const Stage *stage : circuit.stages) {
        pg::Vector<Reader> readers = tunable_readers(circuit, *stage);
        if (readers.empty())
            continue;
        const Stage **same =
            std::ranges::find_if(kept, [&](const Stage *other) { return is_same_stage(*stage, *other); });
        if (same == kept.end())
            kept.push_back(stage);
        else
            for (const Reader &reader : readers)
                reader.block->inputs[reader.input].stage = *same;
    }
}

} // namespace trickle::plan
