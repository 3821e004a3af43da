#include "plan/clauses/scope.hpp"

#include "plan/stages/block.hpp"

namespace trickle::plan {

Scope::Scope(bool is_side, const Block &block, const Bindings &bindings)
    : is_side_(is_side), block_{block.inputs.copy(), list_copy(block.conditions), NIL} {
    bind(bindings, block.outputs);
}

Scope Scope::copy() const {
    Scope other = *this;
    other.block_.inputs = block_.inputs.copy();
    other.block_.conditions = list_copy(block_.conditions);
    other.bound_ = bound_.copy();
    return other;
}

int Scope::add_input(const Input &input) {
    block_.inputs.push_back(input);
    return input_count();
}

List *Scope::merge(const Block &subquery) {
    Block merged = replace_vars(subquery, [&](const Var *var) {
        return var->varlevelsup == 0 ? moved(var, input_count(), 0) : translate(moved(var, 0, -1));
    });
    block_.inputs.append(merged.inputs);
    for (Node *condition : pg::each<Node>(merged.conditions))
        block_.conditions = add_conditions(block_.conditions, condition);
    return merged.outputs;
}

void Scope::add_condition(Node *condition) {
    block_.conditions = add_conditions(block_.conditions, translate(condition));
}

void Scope::bind(const Bindings &bindings, List *columns) {
    int next = 0;
    for (const Binding &binding : bindings) {
        Bound bound{binding.entry, NIL};
        for (int i = 0; i < binding.column_count; i++)
            bound.columns = lappend(bound.columns, list_nth(columns, next++));
        auto earlier =
            std::ranges::count_if(bound_.span(), [&](const Bound &other) { return other.entry < bound.entry; });
        bound_.insert(static_cast<int>(earlier), bound);
    }
}

Scope::Bindings Scope::bindings() const {
    Bindings all;
    for (const Bound &bound : bound_)
        if (bound.entry < first_added_entry)
            all.push_back({bound.entry, list_length(bound.columns)});
    return all;
}

Block Scope::select_all() const {
    Block block = select(NIL);
    for (const Bound &bound : bound_)
        if (bound.entry < first_added_entry)
            block.outputs = list_concat(block.outputs, bound.columns);
    return block;
}

Block Scope::select(List *outputs) const {
    return {block_.inputs.copy(), list_copy(block_.conditions), castNode(List, translate(pg::node(outputs)))};
}

Node *Scope::translate(Node *expression) const {
    return pg::rewrite(expression, [&](Node *node) { return IsA(node, Var) ? resolve(castNode(Var, node)) : nullptr; });
}

Node *Scope::resolve(const Var *var) const {
    const Bound *bound =
        std::find_if(bound_.begin(), bound_.end(), [&](const Bound &b) { return b.entry == var->varno; });
    if (var->varlevelsup > 0 || bound == bound_.end()) {
        if (var->varlevelsup == 0 && !is_side_)
            elog(ERROR, "range table entry %d is not in scope", var->varno);
        return moved(var, 0, is_side_);
    }
    // The planner has given up on a query that reads a system column, and only needs to get to the end.
    if (var->varattno < 0)
        return pg::ColumnType{var->vartype}.null();
    Node *value = pg::nth(bound->columns, (var->varattno > 0 ? var->varattno : list_length(bound->columns)) - 1);
    return pg::with_collation(pg::copy(value), var->varcollid);
}

Scopes copy_scopes(const Scopes &scopes) {
    Scopes copies;
    for (const Scope &scope : scopes)
        copies.push_back(scope.copy());
    return copies;
}

Linear select(const Scopes &scopes, List *outputs) {
    Linear rows;
    for (const Scope &scope : scopes)
        rows.push_back(scope.select(outputs));
    return rows;
}

} // namespace trickle::plan
