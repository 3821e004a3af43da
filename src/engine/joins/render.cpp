// The product rule. With the changed inputs of a join in some order,
//
//   change(A x B x C) = dA x old B x old C  +  new A x dB x old C  +  new A x new B x dC
//
// Any order is right. Lookups and single rows go first, because their old states are the ones that no index
// leads back from. Then comes the largest delta, so that it is seldom needed as part of an old state.
#include "engine/joins/render.hpp"

#include "engine/joins/join_order.hpp"
#include "engine/joins/term.hpp"
#include "pg/catalog/catalog.hpp"
#include "pg/ddl/ddl.hpp"
#include "plan/stages/block.hpp"
#include "plan/stages/calls.hpp"
#include "plan/stages/fold.hpp"
#include "engine/joins/execute.hpp"

namespace trickle::engine {

namespace {

/// The server's work on one UNION ALL grows by the square of its arms, and its stack by their number.
constexpr int max_union_arms = 64;
/// Past these a block's terms cost more than evaluating it whole. See check_changed_inputs().
constexpr int max_changed_joins = 24, max_changed_reads = 12, max_planning_work = 150'000;

Query *nested_union(const pg::Vector<Query *> &arms) {
    if (arms.size() <= max_union_arms)
        return pg::union_all(arms);
    pg::Vector<Query *> groups;
    for (int first = 0; first < arms.size(); first += max_union_arms) {
        pg::Vector<Query *> group;
        group.append(arms.span().subspan(first, std::min(max_union_arms, arms.size() - first)));
        // OFFSET 0 keeps the server from flattening it again.
        groups.push_back(pg::union_all(group))->limitOffset = pg::int8_const(0);
    }
    return nested_union(groups);
}

/// Raises, which makes the refresh FULL. The server's work on a term grows by the square of its relations, and a row
/// that changes in several inputs is joined with itself in all combinations of old and new.
void check_changed_inputs(const plan::Block &block, const pg::Vector<int> &changed, const Bindings &bindings) {
    int most_reads = 0, lookups = 0, joins = 0;
    for (int one : changed) {
        auto is_same = [&](int other) {
            return !block.inputs[other].has_one_row() &&
                   bindings.of(block.inputs[other]).table == bindings.of(block.inputs[one]).table;
        };
        lookups += block.inputs[one].is_lookup;
        joins += !block.inputs[one].has_one_row();
        most_reads = std::max(most_reads, static_cast<int>(std::ranges::count_if(changed, is_same)));
    }
    // A changed lookup has two terms, and is three relations in half of the others.
    int terms = changed.size() + lookups, relations = block.inputs.size() + lookups;
    if (joins > max_changed_joins || most_reads > max_changed_reads ||
        terms * relations * relations > max_planning_work)
        ereport(ERROR, errcode(ERRCODE_STATEMENT_TOO_COMPLEX),
                errmsg("%d inputs of one join have changed at once", changed.size()),
                errhint("Split the query into stream tables that build on each other."));
}

Query *render_new(const plan::Block &block, const Bindings &bindings) {
    return render_term(block, bindings, pg::make_array<Form>(block.inputs.size()));
}

pg::Vector<int> changed_inputs(const plan::Block &block, const Bindings &bindings) {
    pg::Vector<int> changed;
    for (int i = 0; i < block.inputs.size(); i++)
        if (bindings.has_changes(block.inputs[i]))
            changed.push_back(i);
    auto rank = [&](int i) {
        const plan::Input &input = block.inputs[i];
        return std::pair(input.has_one_row() ? INT64_MIN : -bindings.of(input).delta->size(), i);
    };
    std::sort(changed.begin(), changed.end(), [&](int a, int b) { return rank(a) < rank(b); });
    return changed;
}

Node *accumulate(const plan::Accumulator &accumulator, Node *weight, Node *value) {
    Node *kind = pg::node(makeConst(INT4OID, -1, InvalidOid, sizeof(int32),
                                    Int32GetDatum(static_cast<int32>(accumulator.kind)), false, true));
    Oid function = pg::find_function(pg::store_schema, "accumulate", {INT4OID, INT8OID, ANYELEMENTOID});
    Aggref *call = plan::call_aggregate(function, BYTEAOID, list_make3(kind, weight, value));
    call->inputcollid = accumulator.collation;
    return pg::node(call);
}

} // namespace

Query *union_of_terms(const pg::Vector<Query *> &terms) {
    for (Query *term : terms)
        mark_as_term(term, terms.size());
    return nested_union(terms);
}

Query *current_rows(const plan::Linear &linear, const Bindings &bindings) {
    pg::Vector<Query *> arms;
    for (const plan::Block &block : linear)
        arms.push_back(render_new(block, bindings));
    return union_of_terms(arms);
}

double estimate(const plan::Circuit &circuit, const plan::Block &block, bool is_distinct) {
    if (is_distinct && block.outputs == NIL)
        return 1;
    MemoryContext scratch = pg::make_context("trickle estimate");
    double rows = pg::in_context(scratch, [&] {
        Bindings bindings = {&circuit};
        for (const plan::Source &source : circuit.sources)
            bindings.inputs.push_back({.table = source.table, .with_children = source.with_children});
        Query *query = render_new(block, bindings);
        for (TargetEntry *output : pg::each<TargetEntry>(is_distinct ? query->targetList : NIL))
            query->groupClause =
                lappend(query->groupClause, pg::clause_for(pg::default_clause(exprType(pg::node(output->expr))),
                                                           output->ressortgroupref = output->resno));
        // Any order of the joins gives as many rows.
        mark_as_term(query, INT_MAX);
        return plan_with_deltas(query, bindings.inputs)->planTree->plan_rows;
    });
    MemoryContextDelete(scratch);
    return rows;
}

Query *changed_rows(const plan::Linear &linear, const Bindings &bindings) {
    pg::Vector<Query *> terms;
    for (const plan::Block &block : linear) {
        Form *forms = pg::make_array<Form>(block.inputs.size());
        pg::Vector<int> changed = changed_inputs(block, bindings);
        check_changed_inputs(block, changed, bindings);
        for (int i : changed)
            forms[i] = Form::Old;
        for (int i : changed) {
            auto add_term = [&](const plan::Block &rows, Form form) {
                forms[i] = form;
                terms.push_back(render_term(rows, bindings, forms));
            };
            plan::Block between = block;
            if (const auto *range = std::ranges::find(bindings.ranges, &block.inputs[i], &Bindings::Range::input);
                range != bindings.ranges.end())
                between.conditions = lappend(list_copy(block.conditions), range->condition);
            add_term(between, Form::Change);
            if (block.inputs[i].is_lookup)
                add_term(block, Form::Padding);
            forms[i] = Form::New;
        }
    }
    return union_of_terms(terms);
}

Query *rows_of_groups(const plan::Stage &fold, const Bindings &bindings, int keys_index, const Bitmapset *null_keys) {
    pg::Vector<Query *> arms;
    for (const plan::Block &block : fold.input) {
        Query *rows = render_new(block, bindings);
        int keys = pg::add_from(rows, delta_entry(bindings.inputs, keys_index));
        for (int key = 0; key < fold.fold.keys.size(); key++) {
            Node *value = pg::copy(pg::nth(pg::outputs_of(rows), key + 1));
            Node *match = bms_is_member(key, null_keys)
                              ? pg::null_test(value, IS_NULL)
                              : pg::compare(fold.fold.keys[key]->eqop, value, fold.columns[key].var(keys, key + 2),
                                            fold.columns[key].collation);
            rows->jointree->quals = make_and_qual(rows->jointree->quals, match);
        }
        arms.push_back(rows);
    }
    return union_of_terms(arms);
}

Query *first_values(const plan::Stage &fold, const Bindings &bindings, Row keys, const plan::Accumulator &extreme,
                    int count) {
    RowShape shape(fold.columns.span());
    plan::Linear rows;
    for (const plan::Block &block : fold.input)
        rows.push_back(plan::values_of(block, fold.fold.keys.size(), extreme.argument));
    pg::Vector<pg::ColumnType> types = plan::types_of(rows);
    Node *value = plan::column(types, fold.fold.keys.size());
    List *conditions = NIL;
    for (int key = 0; key < fold.fold.keys.size(); key++)
        conditions =
            lappend(conditions, keys.nulls[key] ? pg::null_test(plan::column(types, key), IS_NULL)
                                                : pg::compare(fold.fold.keys[key]->eqop, plan::column(types, key),
                                                              shape.constant(key, keys), types[key].collation));
    value = pg::with_collation(value, extreme.collation);
    Query *query = pg::select_from(
        current_rows(plan::project(plan::filter(rows, pg::all_of(conditions)), list_make1(value)), bindings));
    pg::add_output(query, pg::ColumnType::of(value).var(1, 2))->ressortgroupref = 1;
    query->sortClause = list_make1(pg::clause_for(pg::default_clause(exprType(value)), 1));
    if (extreme.kind == plan::Accumulation::Max)
        query->sortClause = plan::reversed(query->sortClause);
    query->limitCount = pg::int8_const(count);
    query->limitOption = LIMIT_OPTION_WITH_TIES;
    return query;
}

Query *grouped(const plan::Stage &fold, Query *rows) {
    pg::Vector<pg::ColumnType> types = pg::types_of(pg::outputs_of(rows));
    auto argument = [&](int index) { return types[index + 1].var(1, index + 2); };
    Query *query = pg::select_from(rows);
    query->hasAggs = true;
    for (int key = 0; key < fold.fold.keys.size(); key++) {
        pg::add_output(query, argument(key))->ressortgroupref = key + 1;
        query->groupClause = lappend(query->groupClause, pg::clause_for(fold.fold.keys[key], key + 1));
    }
    for (const plan::Accumulator &accumulator : fold.fold.accumulators) {
        Node *weight = weight_type.var(1, 1);
        if (accumulator.times >= 0)
            weight = pg::call(F_INT8MUL, INT8OID, list_make2(weight, argument(accumulator.times)));
        pg::add_output(query, accumulate(accumulator, weight, argument(accumulator.argument)));
    }
    return query;
}

} // namespace trickle::engine
