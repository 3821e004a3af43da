#include "plan/circuit.hpp"

#include "pg/session/settings.hpp"
#include "plan/stages/block.hpp"
#include "plan/dependencies/relations.hpp"
#include "plan/rewrites/keys.hpp"
#include "plan/limits.hpp"
#include "plan/clauses/planner.hpp"
#include "plan/rewrites/prune.hpp"
#include "plan/dependencies/purity.hpp"
#include "plan/dependencies/settings.hpp"
#include "plan/rewrites/trim.hpp"
#include "plan/stages/types.hpp"
#include "plan/rewrites/inline.hpp"
#include "plan/rewrites/settle.hpp"
#include "plan/rewrites/clock.hpp"
#include "plan/dependencies/foundations.hpp"

extern "C" {
#include "catalog/pg_inherits.h"
}

namespace trickle::plan {

namespace {

/// Each stage can carry all the columns of the one before, which is quadratic in a chain of them.
constexpr int max_stored_columns = 50'000;

/// Lists the stage after all that it reads.
void add_stage(pg::Vector<Stage *> &stages, Stage *stage) {
    check_stack_depth();
    if (stages.contains(stage))
        return;
    for (const Block *block : stage->blocks())
        for (const Input &input : block->inputs)
            if (input.stage && input.stage != stage)
                add_stage(stages, const_cast<Stage *>(input.stage));
    stage->number = stages.size();
    stages.push_back(stage);
}

void relist_stages(pg::Vector<Stage *> &stages) {
    Stage *root = std::exchange(stages, {}).back();
    add_stage(stages, root);
}

pg::Vector<Stage *> stages_of(Query *query) {
    pg::Vector<Stage *> stages;
    // How often a volatile function is called is part of the result, so such a query cannot be taken apart.
    const char *cause = volatile_call_in(query);
    if (cause == nullptr && may_print_objects(query))
        cause = "a row that may hold the name of an object";
    add_stage(stages, cause ? recompute_stage(query, cause) : root_stage(query));
    trim(stages);
    relist_stages(stages);
    int columns = 0;
    for (const Stage *stage : stages.span().first(stages.size() - 1)) {
        if (!can_store(stage->columns.span()))
            return {recompute_stage(query, "an anonymous row to be stored, as for GROUP BY ROW()")};
        columns += stage->columns.size();
    }
    check_limit(columns, max_stored_columns, "columns in all its stages");
    return stages;
}

/// Returns the inlined query for the range.
Query *confine(Circuit &circuit, Query *inlined, const Confinement &confinement) {
    circuit.undivided = inlined;
    circuit.division = divide(inlined, confinement.key, confinement.range);
    Division written = divide(circuit.query, confinement.key, confinement.range);
    if (circuit.division.obstacle)
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("the condition cannot divide the query's rows into frozen and live ones"),
                errdetail("A row must be made only from rows that freeze with it, but %s.", circuit.division.obstacle),
                errhint("Freeze by a column that the query groups by, as in day < current_date - 7. Put running totals "
                        "and rankings across days in a view on this table."));
    circuit.query = written.obstacle ? circuit.division.query : written.query;
    return circuit.division.query;
}

} // namespace

bool Input::has_one_row() const {
    return is_lookup || (stage && stage->has_one_row());
}

List *Block::expressions() const {
    List *all = list_make2(conditions, outputs);
    for (const Input &input : inputs)
        all = lappend(all, expressions_of(input));
    return all;
}

pg::Vector<Block *> Stage::blocks() const {
    pg::Vector<Block *> all;
    for (const Linear &linear : {input, fixpoint.step, nearest.domain, nearest.probes})
        for (Block &block : linear)
            all.push_back(&block);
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

void Circuit::relist() {
    relist_stages(stages);
}

const Stage *Circuit::recompute_stage() const {
    auto found = std::find_if(stages.begin(), stages.end(),
                              [](const Stage *stage) { return stage->kind == Stage::Kind::Recompute; });
    return found == stages.end() ? nullptr : *found;
}

bool Circuit::follows_only_the_clock() const {
    return is_polled() && !may_read_clock_words && std::ranges::all_of(stages, [](const Stage *stage) {
               return !stage->recompute.is_polled || stage->kind == Stage::Kind::Clock;
           });
}

bool Circuit::is_polled() const {
    return may_read_clock_words ||
           std::ranges::any_of(stages, [](const Stage *stage) { return stage->recompute.is_polled; });
}

void add_source(pg::Vector<Source> &sources, const Source &source) {
    auto key = [](const Source &each) { return std::pair(each.table, each.with_children); };
    Source *place = std::ranges::lower_bound(sources, key(source), {}, key);
    if (place != sources.end() && key(*place) == key(source))
        place->columns = bms_add_members(place->columns, source.columns);
    else
        sources.insert(static_cast<int>(place - sources.begin()),
                       {source.table, source.with_children, bms_copy(source.columns)});
}

void add_sources(pg::Vector<Source> &sources, const Stage &reader) {
    for (const Block *block : reader.blocks())
        for (int i = 0; i < block->inputs.size(); i++)
            if (const Input &input = block->inputs[i]; input.kind == Input::Kind::Table)
                add_source(sources, {input.table, input.with_children, block->columns_read(i)});
    for (const Source &source : reader.recompute.sources)
        add_source(sources, source);
}

void refuse_policies_on_session_user(const Query *query) {
    pg::each_node(query, [&](Node *node, int) {
        List *policies = IsA(node, RangeTblEntry) ? castNode(RangeTblEntry, node)->securityQuals : NIL;
        if (policies == NIL)
            return;
        Foundations bodies = named_foundations_of(policies);
        const char *cause = bodies.session_functions.empty() ? nullptr : bodies.session_functions[0];
        pg::each_node(policies, [&](Node *part, int) { cause = cause ? cause : session_function_at(part); });
        bodies.settings.append(settings_in(policies));
        for (const char *name : bodies.settings)
            cause = names_the_session(name) ? psprintf("the setting \"%s\"", name) : cause;
        if (cause)
            ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                    errmsg("a stream table cannot read table \"%s\", whose row security depends on %s",
                           get_rel_name(castNode(RangeTblEntry, node)->relid), cause),
                    errhint("Use current_user in the policy and its functions. That is the stream table's owner."));
    });
}

void refuse_unless_read_only(const Query *query) {
    if (query->hasModifyingCTE)
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("a stream table's query cannot modify data"),
                errhint("Remove INSERT, UPDATE, DELETE and MERGE from its WITH clause."));
    if (pg::any_node(query, [](Node *node, int) { return IsA(node, Query) && castNode(Query, node)->rowMarks; }))
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("a stream table's query cannot lock rows"),
                errhint("Remove FOR UPDATE and FOR SHARE."));
}

pg::Vector<const char *> session_settings_for(const Query *analyzed) {
    pg::Vector<const char *> settings;
    Query *query = expand_views(analyzed);
    pg::Vector<const char *> names = custom_settings_in(query);
    names.append(extension_settings_in(with_functions_inlined(query, {})));
    for (const char *name : names)
        if (const char *value = GetConfigOption(name, true, false); value && !pg::setting_in(settings.span(), name))
            settings.push_back(psprintf("%s=%s", name, value));
    return settings;
}

Circuit plan_circuit(const Query *analyzed, const char *recompute_cause, std::span<const char *const> settings,
                     const Confinement *confinement) {
    Circuit circuit = {};
    circuit.query = with_custom_settings(expand_views(analyzed), settings);
    refuse_unless_read_only(circuit.query);
    Query *query = with_functions_inlined(circuit.query, settings);
    if (confinement)
        query = confine(circuit, query, *confinement);
    query = castNode(Query, with_calls_settled(pg::node(query)));
    circuit.rewritten = equal(query, circuit.query) ? nullptr : pg::copy(query);
    refuse_policies_on_session_user(query);
    // Inlining leaves out an argument that the body does not use.
    Query *both = circuit.rewritten ? pg::select_from(circuit.query) : circuit.query;
    if (circuit.rewritten)
        pg::add_from(both, pg::subquery_entry(circuit.rewritten));
    circuit.relations = relations_read(both);
    for (Oid type : types_in(both))
        if (Oid relation = get_typ_typrelid(type); OidIsValid(relation))
            circuit.type_relations.push_back(relation);
    circuit.permissions = permissions_needed(both);
    for (const char *name : extension_settings_in(query)) {
        const char *value = pg::setting_in(settings, name);
        circuit.settings.push_back(psprintf("%s=%s", name, value ? value : GetConfigOptionResetString(name)));
    }

    prune_unused_outputs(query);
    circuit.stages = stages_of(query);
    circuit.key = infer_key(circuit.root());
    circuit.smallest_key = infer_key(circuit.root(), true);
    for (Stage *stage : circuit.stages)
        store_compared_values(*stage);
    circuit.relist();
    // Nothing would be gained by a check that fails, where the query is run whole anyway.
    if (recompute_cause || circuit.root().kind == Stage::Kind::Recompute)
        circuit.stages = {recompute_stage(castNode(Query, without_checks(pg::node(query), false)),
                                          recompute_cause ? recompute_cause : circuit.root().recompute.cause)};
    fence_many_branches(circuit.query);
    for (const Stage *stage : circuit.stages) {
        fence_many_branches(stage->recompute.query);
        add_sources(circuit.sources, *stage);
    }
    for (Source &source : circuit.sources) {
        source.tables = tables_of(source.table, source.with_children);
        // Only a function may name it.
        for (Oid table : pg::oids(circuit.relations.contains(source.table)
                                      ? NIL
                                      : find_all_inheritors(source.table, AccessShareLock, nullptr)))
            circuit.relations.intern(table);
    }
    return circuit;
}

} // namespace trickle::plan
