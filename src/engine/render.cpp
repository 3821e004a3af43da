// The product rule. With the changed inputs of a join in some order,
//
//   change(A x B x C) = dA x old B x old C  +  new A x dB x old C  +  new A x new B x dC
//
// The snapshot shows only new states, so an old one is the new one with its delta subtracted. The first input
// is never needed in that form, so the largest delta goes first.
#include "engine/render.hpp"

#include "pg/catalog.hpp"
#include "pg/ddl.hpp"
#include "plan/block.hpp"

extern "C" {
#include "catalog/pg_aggregate.h"
}

namespace trickle::engine {

namespace {

enum class Form { New, Old, Change };

constexpr pg::ColumnType weight_type{INT8OID};

int add_from(Query *query, RangeTblEntry *entry) {
    query->rtable = lappend(query->rtable, entry);
    return pg::list_last_entry(query);
}

RangeTblEntry *subquery_entry(Query *subquery) {
    RangeTblEntry *entry = makeNode(RangeTblEntry);
    entry->rtekind = RTE_SUBQUERY;
    entry->subquery = subquery;
    entry->eref = makeAlias("rows", NIL);
    for (TargetEntry *output : pg::each<TargetEntry>(subquery->targetList))
        entry->eref->colnames = lappend(entry->eref->colnames, makeString(output->resname));
    return entry;
}

Query *union_all(const pg::Vector<Query *> &arms) {
    if (arms.size() == 1)
        return arms[0];
    pg::Vector<pg::ColumnType> types = pg::types_of(pg::outputs_of(arms[0]));
    for (const Query *arm : arms)
        for (int i = 0; const pg::ColumnType &type : pg::types_of(pg::outputs_of(arm)))
            if (pg::ColumnType &common = types[i++]; common.typmod != type.typmod)
                common.typmod = -1;

    Query *query = pg::make_select();
    SetOperationStmt shape = {.type = T_SetOperationStmt, .op = SETOP_UNION, .all = true};
    for (int i = 0; i < types.size(); i++) {
        shape.colTypes = lappend_oid(shape.colTypes, types[i].type);
        shape.colTypmods = lappend_int(shape.colTypmods, types[i].typmod);
        shape.colCollations = lappend_oid(shape.colCollations, types[i].collation);
        pg::add_output(query, types[i].var(1, i + 1));
    }
    for (Query *arm : arms) {
        query->rtable = lappend(query->rtable, subquery_entry(arm));
        RangeTblRef *reference = makeNode(RangeTblRef);
        reference->rtindex = list_length(query->rtable);
        shape.larg = query->setOperations;
        shape.rarg = pg::node(reference);
        query->setOperations = shape.larg ? pg::node(pg::make<SetOperationStmt>(shape)) : shape.rarg;
    }
    return query;
}

RangeTblEntry *old_state(const Bindings &bindings, int index) {
    const DeltaInput &input = bindings.inputs[index];
    Query *now = pg::make_select(), *undo = pg::make_select();
    pg::add_table_entry(now, input.table, AccessShareLock);
    pg::list_last_entry(now);
    add_from(undo, delta_entry(bindings.inputs, index));
    pg::add_output(now, pg::int8_const(1));
    pg::add_output(undo, pg::call(F_INT8UM, INT8OID, list_make1(weight_type.var(1, 1))));
    for (int i = 0; i < input.columns.size(); i++) {
        pg::ColumnType type = input.delta->shape().type(i);
        pg::add_output(now, type.var(1, input.columns[i]));
        pg::add_output(undo, type.var(1, i + 2));
    }
    RangeTblEntry *entry = subquery_entry(union_all({now, undo}));
    mark_as_old_state(entry, index);
    return entry;
}

/// The block with each input in the given form.
Query *render_block(const plan::Block &block, const Bindings &bindings, const Form *forms) {
    auto convert = [&](Node *expression) {
        return pg::rewrite(expression, [&](Node *node) -> Node * {
            const auto *var = reinterpret_cast<Var *>(node);
            if (!IsA(node, Var) || forms[var->varno - 1] == Form::New)
                return nullptr;
            const DeltaInput &input = bindings.inputs[bindings.index_of(block.input_of(var))];
            return pg::ColumnType::of(node).var(var->varno, input.columns.index_of(var->varattno) + 2);
        });
    };

    Query *query = pg::make_select();
    Node *weight = nullptr;
    for (int i = 0; i < block.inputs.size(); i++) {
        int index = bindings.index_of(block.inputs[i]);
        if (index < 0) {
            add_from(query, pg::copy(plan::convert_function(block.inputs[i].function, convert)));
        } else if (forms[i] == Form::New) {
            pg::add_table_entry(query, bindings.inputs[index].table, AccessShareLock);
            pg::list_last_entry(query);
        } else {
            add_from(query, forms[i] == Form::Old ? old_state(bindings, index) : delta_entry(bindings.inputs, index));
            Node *factor = weight_type.var(i + 1, 1);
            weight = weight ? pg::call(F_INT8MUL, INT8OID, list_make2(weight, factor)) : factor;
        }
    }
    pg::add_output(query, weight ? weight : pg::int8_const(1));
    for (Node *output : pg::each<Node>(block.outputs))
        pg::add_output(query, convert(output));
    if (block.conditions)
        query->jointree->quals = convert(pg::node(make_ands_explicit(block.conditions)));
    return query;
}

Query *render_new(const plan::Block &block, const Bindings &bindings) {
    return render_block(block, bindings, pg::make_array<Form>(block.inputs.size()));
}

Node *equal_keys(const SortGroupClause *key, Node *left, Node *right) {
    Oid input_type, same_type;
    op_input_types(key->eqop, &input_type, &same_type);
    Oid collation = exprCollation(right);
    auto as_input = [&](Node *value) {
        bool fits = exprType(value) == input_type || get_typtype(input_type) == TYPTYPE_PSEUDO;
        return fits ? pg::expr(value)
                    : pg::expr(makeRelabelType(pg::expr(value), input_type, -1, collation, COERCE_IMPLICIT_CAST));
    };
    return pg::node(make_opclause(key->eqop, BOOLOID, false, as_input(left), as_input(right), InvalidOid, collation));
}

Node *accumulate(const plan::Accumulator &accumulator, Node *value) {
    Node *kind = pg::node(makeConst(INT4OID, -1, InvalidOid, sizeof(int32),
                                    Int32GetDatum(static_cast<int32>(accumulator.kind)), false, true));
    Aggref *call = makeNode(Aggref);
    call->aggfnoid = pg::find_function(pg::store_schema, "accumulate", {INT4OID, INT8OID, ANYELEMENTOID});
    call->aggtype = BYTEAOID;
    call->inputcollid = accumulator.collation;
    call->aggkind = AGGKIND_NORMAL;
    call->aggsplit = AGGSPLIT_SIMPLE;
    call->aggno = call->aggtransno = call->location = -1;
    for (Node *argument : {kind, weight_type.var(1, 1), value}) {
        auto number = static_cast<AttrNumber>(list_length(call->args) + 1);
        call->args = lappend(call->args, makeTargetEntry(pg::expr(argument), number, nullptr, false));
        call->aggargtypes = lappend_oid(call->aggargtypes, exprType(argument));
    }
    return pg::node(call);
}

} // namespace

int Bindings::index_of_table(Oid table) const {
    const pg::Vector<plan::Source> &sources = circuit->sources;
    return std::find_if(sources.begin(), sources.end(), [&](const plan::Source &s) { return s.table == table; }) -
           sources.begin();
}

int Bindings::index_of(const plan::Input &input) const {
    return input.kind == plan::Input::Kind::Table   ? index_of_table(input.table)
           : input.kind == plan::Input::Kind::Stage ? index_of(*input.stage)
                                                    : -1;
}

bool Bindings::has_changes(const plan::Input &input) const {
    int index = index_of(input);
    return index >= 0 && inputs[index].has_changes();
}

Query *current_rows(const plan::Linear &linear, const Bindings &bindings) {
    pg::Vector<Query *> arms;
    for (const plan::Block &block : linear)
        arms.push_back(render_new(block, bindings));
    return union_all(arms);
}

Query *changed_rows(const plan::Linear &linear, const Bindings &bindings) {
    pg::Vector<Query *> terms;
    for (const plan::Block &block : linear) {
        Form *forms = pg::make_array<Form>(block.inputs.size());
        pg::Vector<int> changed;
        for (int i = 0; i < block.inputs.size(); i++)
            if (bindings.has_changes(block.inputs[i])) {
                changed.push_back(i);
                forms[i] = Form::Old;
            }
        auto size = [&](int i) { return bindings.inputs[bindings.index_of(block.inputs[i])].delta->size(); };
        std::sort(changed.begin(), changed.end(), [&](int a, int b) { return size(a) > size(b); });
        for (int i : changed) {
            forms[i] = Form::Change;
            terms.push_back(render_block(block, bindings, forms));
            forms[i] = Form::New;
        }
    }
    return union_all(terms);
}

Query *rows_of_groups(const plan::Stage &fold, const Bindings &bindings, int keys_index, const Bitmapset *null_keys) {
    pg::Vector<Query *> arms;
    for (const plan::Block &block : fold.input) {
        Query *query = arms.push_back(render_new(block, bindings));
        int keys = add_from(query, delta_entry(bindings.inputs, keys_index));
        for (int key = 0; key < fold.fold.keys.size(); key++) {
            Node *value = pg::copy(static_cast<Node *>(list_nth(block.outputs, key)));
            Node *match = bms_is_member(key, null_keys)
                              ? pg::null_test(value, IS_NULL)
                              : equal_keys(fold.fold.keys[key], value, fold.columns[key].var(keys, key + 2));
            query->jointree->quals = make_and_qual(query->jointree->quals, match);
        }
    }
    return union_all(arms);
}

Query *grouped(const plan::Stage &fold, Query *rows) {
    pg::Vector<pg::ColumnType> types = pg::types_of(pg::outputs_of(rows));
    auto argument = [&](int index) { return types[index + 1].var(1, index + 2); };
    Query *query = pg::make_select();
    query->hasAggs = true;
    add_from(query, subquery_entry(rows));
    for (int key = 0; key < fold.fold.keys.size(); key++) {
        SortGroupClause *clause = pg::copy(fold.fold.keys[key]);
        clause->tleSortGroupRef = pg::add_output(query, argument(key))->ressortgroupref = key + 1;
        query->groupClause = lappend(query->groupClause, clause);
    }
    for (const plan::Accumulator &accumulator : fold.fold.accumulators)
        pg::add_output(query, accumulate(accumulator, argument(accumulator.argument)));
    return query;
}

} // namespace trickle::engine
