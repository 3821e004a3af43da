#include "plan/circuit.hpp"

#include "plan/flatten.hpp"
#include "plan/keys.hpp"
#include "plan/prune.hpp"
#include "plan/purity.hpp"
#include "plan/relations.hpp"

namespace trickle::plan {

namespace {

Query *expand_views(const Query *analyzed) {
    Query *query = pg::copy(analyzed);
    AcquireRewriteLocks(query, true, false);
    return linitial_node(Query, QueryRewrite(query));
}

void add_stage(Circuit &circuit, Stage *stage) {
    check_stack_depth();
    if (circuit.stages.contains(stage))
        return;
    for (const Block &block : stage->input)
        for (int i = 0; i < block.inputs.size(); i++) {
            const Input &input = block.inputs[i];
            if (input.kind == Input::Kind::Stage)
                add_stage(circuit, const_cast<Stage *>(input.stage));
            else if (input.kind == Input::Kind::Table)
                add_source(circuit.sources, input.table, block.columns_read(i));
        }
    for (const Source &source : stage->recompute.sources)
        add_source(circuit.sources, source.table, source.columns);
    stage->number = circuit.stages.size();
    circuit.stages.push_back(stage);
}

} // namespace

List *Block::expressions() const {
    List *all = list_make2(conditions, outputs);
    for (const Input &input : inputs)
        if (const RangeTblEntry *entry = input.function)
            all = lappend(all, list_make3(entry->functions, entry->values_lists, entry->tablefunc));
    return all;
}

Bitmapset *Block::columns_read(int input) const {
    Bitmapset *columns = nullptr;
    pg::each_node(expressions(), [&](Node *node, int) {
        if (IsA(node, Var) && castNode(Var, node)->varno == input + 1)
            columns = bms_add_member(columns, castNode(Var, node)->varattno);
    });
    return columns;
}

const Stage *Circuit::recompute_stage() const {
    auto found = std::find_if(stages.begin(), stages.end(),
                              [](const Stage *stage) { return stage->kind == Stage::Kind::Recompute; });
    return found == stages.end() ? nullptr : *found;
}

bool Circuit::is_polled() const {
    return std::any_of(stages.begin(), stages.end(), [](const Stage *stage) { return stage->recompute.is_polled; });
}

void add_source(pg::Vector<Source> &sources, Oid table, const Bitmapset *columns) {
    Source *place = std::find_if(sources.begin(), sources.end(), [&](const Source &s) { return s.table >= table; });
    if (place != sources.end() && place->table == table) {
        place->columns = bms_add_members(place->columns, columns);
        return;
    }
    sources.insert(static_cast<int>(place - sources.begin()), {table, bms_copy(columns)});
}

void refuse_unless_read_only(const Query *query) {
    if (query->hasModifyingCTE)
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("a stream table's query cannot modify data"),
                errhint("Remove INSERT, UPDATE, DELETE and MERGE from its WITH clause."));
    if (pg::any_node(query, [](Node *node, int) { return IsA(node, Query) && castNode(Query, node)->rowMarks; }))
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("a stream table's query cannot lock rows"),
                errhint("Remove FOR UPDATE and FOR SHARE."));
}

Circuit plan_circuit(const Query *analyzed, const char *recompute_cause) {
    Circuit circuit = {};
    circuit.query = expand_views(analyzed);
    refuse_unless_read_only(circuit.query);
    circuit.relations = relations_read(circuit.query);
    circuit.permissions = permissions_needed(circuit.query);

    Query *query = pg::copy(circuit.query);
    prune_unused_outputs(query);
    // How often a volatile function is called is part of the result, so such a query cannot be taken apart.
    const char *cause = volatile_call_in(query);
    Stage *root = cause ? recompute_stage(query, cause) : root_stage(query);
    circuit.key = infer_key(*root);
    add_stage(circuit, recompute_cause ? recompute_stage(query, recompute_cause) : root);
    return circuit;
}

} // namespace trickle::plan
