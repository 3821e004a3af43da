#include "plan/scope.hpp"

#include "plan/block.hpp"

namespace trickle::plan {

namespace {

Var *moved(const Var *var, int added_varno, int added_levels) {
    Var *copy = pg::copy(var);
    copy->varno += added_varno;
    copy->varlevelsup += added_levels;
    copy->varnosyn = copy->varno;
    copy->varattnosyn = copy->varattno;
    return copy;
}

List *entry_columns(RangeTblEntry *entry, int varno, List **names = nullptr) {
    List *columns = NIL;
    pg::expand_entry(entry, varno, 0, names, &columns);
    return columns;
}

} // namespace

Scope::Scope(Query *query) : query_(query) {
    for (int i = 0; i <= list_length(query->rtable); i++)
        columns_.push_back(NIL);
}

void Scope::add_table(int entry) {
    RangeTblEntry *table = rt_fetch(entry, query_->rtable);
    block_.inputs.push_back({.kind = Input::Kind::Table, .table = table->relid, .alias = table->eref->aliasname});
    int varno = input_count();

    // Not from the entry, whose list of columns is as old as the view that holds it.
    Relation relation = table_open(table->relid, AccessShareLock);
    TupleDesc columns = RelationGetDescr(relation);
    for (AttrNumber number = 1; number <= columns->natts; number++) {
        Form_pg_attribute column = TupleDescAttr(columns, number - 1);
        Node *value = pg::virtual_column_expression(relation, number);
        if (value)
            ChangeVarNodes(value, 1, varno, 0);
        else if (column->attisdropped)
            value = pg::ColumnType{INT4OID}.null();
        else
            value = pg::ColumnType::of(column).var(varno, number);
        columns_[entry] = lappend(columns_[entry], value);
    }
    table_close(relation, NoLock);
}

void Scope::add_function(int entry) {
    RangeTblEntry *function =
        convert_function(rt_fetch(entry, query_->rtable), [&](Node *expression) { return translate(expression); });
    block_.inputs.push_back({.kind = Input::Kind::Function, .function = function, .alias = function->eref->aliasname});
    columns_[entry] = entry_columns(function, input_count());
}

Scope Scope::joined_with(int entry, const Block &subquery) const {
    auto pull_up = [&](Node *expression) {
        return pg::rewrite(expression, [&](Node *node) -> Node * {
            if (!IsA(node, Var))
                return nullptr;
            const Var *var = castNode(Var, node);
            return var->varlevelsup == 0 ? pg::node(moved(var, input_count(), 0))
                                         : translate(pg::node(moved(var, 0, -1)));
        });
    };
    Scope joined = *this;
    joined.columns_ = columns_.copy();
    joined.block_.inputs = block_.inputs.copy();
    for (Input input : subquery.inputs) {
        if (input.function)
            input.function = convert_function(input.function, pull_up);
        joined.block_.inputs.push_back(input);
    }
    joined.block_.conditions =
        list_concat_copy(block_.conditions, castNode(List, pull_up(pg::node(subquery.conditions))));
    joined.columns_[entry] = castNode(List, pull_up(pg::node(subquery.outputs)));
    return joined;
}

void Scope::add_condition(Node *condition) {
    block_.conditions = add_conditions(block_.conditions, translate(condition));
}

Block Scope::select(List *outputs) const {
    Block block = block_;
    block.outputs = castNode(List, translate(pg::node(outputs)));
    return block;
}

Node *Scope::translate(Node *expression) const {
    return pg::rewrite(expression, [&](Node *node) -> Node * {
        return IsA(node, Var) && castNode(Var, node)->varlevelsup == 0 ? resolve(castNode(Var, node)) : nullptr;
    });
}

Node *Scope::resolve(const Var *var) const {
    if (var->varattno == 0)
        return whole_row(var);
    const RangeTblEntry *entry = rt_fetch(var->varno, query_->rtable);
    auto *value = static_cast<Node *>(
        list_nth(entry->rtekind == RTE_JOIN ? entry->joinaliasvars : columns_[var->varno], var->varattno - 1));
    value = entry->rtekind == RTE_JOIN ? translate(value) : pg::copy(value);
    if (exprCollation(value) == var->varcollid)
        return value;
    return pg::node(
        makeRelabelType(pg::expr(value), var->vartype, var->vartypmod, var->varcollid, COERCE_IMPLICIT_CAST));
}

Node *Scope::whole_row(const Var *var) const {
    RangeTblEntry *entry = rt_fetch(var->varno, query_->rtable);
    List *names = NIL;
    List *columns = entry_columns(entry, var->varno, &names);
    // A function that returns a scalar is its own whole row.
    if (!type_is_rowtype(var->vartype))
        return translate(static_cast<Node *>(linitial(columns)));

    RowExpr *row = makeNode(RowExpr);
    row->row_typeid = var->vartype;
    row->row_format = COERCE_IMPLICIT_CAST;
    row->location = -1;
    for (int i = 0; i < list_length(columns); i++) {
        auto *column = static_cast<Node *>(list_nth(columns, i));
        bool is_dropped = column == nullptr || strVal(list_nth(names, i))[0] == '\0';
        if (var->vartype != RECORDOID) {
            row->args = lappend(row->args, is_dropped ? pg::ColumnType{INT4OID}.null() : translate(column));
        } else if (!is_dropped) {
            row->args = lappend(row->args, translate(column));
            row->colnames = lappend(row->colnames, list_nth(names, i));
        }
    }
    return pg::node(row);
}

Node *expand_join_aliases(Query *query, Node *expression) {
    return pg::rewrite(expression, [&](Node *node) -> Node * {
        const auto *var = reinterpret_cast<Var *>(node);
        if (!IsA(node, Var) || var->varlevelsup > 0 || var->varattno <= 0)
            return nullptr;
        const RangeTblEntry *entry = rt_fetch(var->varno, query->rtable);
        if (entry->rtekind != RTE_JOIN)
            return nullptr;
        return expand_join_aliases(query, static_cast<Node *>(list_nth(entry->joinaliasvars, var->varattno - 1)));
    });
}

} // namespace trickle::plan
