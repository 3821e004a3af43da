#include "plan/planner.hpp"

#include "plan/block.hpp"
#include "plan/correlation.hpp"
#include "plan/relations.hpp"

namespace trickle::plan {

namespace {

// The limits in docs/queries.md.
constexpr int max_depth = 100;
constexpr int max_stages = 500;
constexpr int max_inputs = 200;
constexpr int max_blocks = 20'000;

/// Past these, rows are stored rather than merged, because merging would multiply the work of planning.
constexpr int max_merged_blocks = 16;
constexpr int max_merged_inputs = 24;

void check_limit(int count, int limit, const char *what) {
    if (count > limit)
        ereport(ERROR, errcode(ERRCODE_STATEMENT_TOO_COMPLEX), errmsg("query is too complex for a stream table"),
                errdetail("It needs more than %d %s.", limit, what),
                errhint("Split it into stream tables that build on each other."));
}

bool is_self_contained(Query *query) {
    return !pg::any_node(query, [](Node *node, int depth) {
        if (IsA(node, Var))
            return static_cast<int>(castNode(Var, node)->varlevelsup) >= depth;
        const auto *entry = reinterpret_cast<RangeTblEntry *>(node);
        return IsA(node, RangeTblEntry) && entry->rtekind == RTE_CTE && static_cast<int>(entry->ctelevelsup) >= depth;
    });
}

Linear plan_level(Planner &planner, const Frame *parent, Query *query) {
    check_stack_depth();
    Frame frame{planner, parent, query};
    check_limit(frame.depth, max_depth, "levels of subqueries and outer joins");
    return plan_select(frame);
}

bool reads_stage(const Linear &rows, bool (*test)(const Stage *, const void *), const void *argument,
                 pg::Vector<const Stage *> &seen) {
    for (const Block &block : rows)
        for (const Input &input : block.inputs) {
            if (input.stage == nullptr || seen.contains(input.stage))
                continue;
            seen.push_back(input.stage);
            if (test(input.stage, argument) || reads_stage(input.stage->input, test, argument, seen))
                return true;
        }
    return false;
}

} // namespace

void Frame::give_up(const char *obstacle) const {
    if (planner.obstacle == nullptr)
        planner.obstacle = obstacle;
}

Stage *Frame::add_stage(Stage::Kind kind, const Linear &input, pg::Vector<pg::ColumnType> columns) const {
    check_limit(++planner.stage_count, max_stages, "stages");
    auto *stage = pg::make<Stage>(kind);
    stage->input = input;
    stage->columns = columns;
    for (int i = 1; i <= columns.size(); i++)
        stage->names.push_back(psprintf("c%d", i));
    return stage;
}

void Frame::join(const Linear &given, const Scope::Bindings &bindings) {
    int inputs = given[0].inputs.size(), own_inputs = scopes[0].input_count();
    bool is_too_large = (scopes.size() > 1 && given.size() > 1 && scopes.size() * given.size() > max_merged_blocks) ||
                        (inputs > 1 && own_inputs > 0 && own_inputs + inputs > max_merged_inputs);
    Linear rows = is_too_large && !is_correlated(given) ? store(*this, given) : given;
    check_limit(planner.block_count += scopes.size() * rows.size(), max_blocks,
                "joins, with those over UNION ALL multiplied out");

    Scopes joined;
    for (const Scope &scope : scopes)
        for (const Block &block : rows) {
            Scope &next = joined.push_back(scope.copy());
            next.bind(bindings, next.merge(block));
            check_limit(next.input_count(), max_inputs, "tables in one join");
        }
    scopes = joined;
}

List *Frame::join(const Linear &rows) {
    int entry = new_entry();
    pg::Vector<pg::ColumnType> types = types_of(rows);
    join(rows, {{entry, types.size()}});
    List *vars = NIL;
    for (int i = 0; i < types.size(); i++)
        vars = lappend(vars, types[i].var(entry, i + 1));
    return vars;
}

List *Frame::restart_with(const Linear &rows, int entry) {
    scopes = {};
    for (const Block &block : rows)
        scopes.push_back(Scope(is_side, block, {{entry, list_length(block.outputs)}}));
    List *vars = NIL;
    for (int i = 0; pg::ColumnType type : types_of(rows))
        vars = lappend(vars, type.var(entry, ++i));
    return vars;
}

Linear plan_subquery(const Frame &parent, Query *query) {
    Planner &planner = parent.planner;
    for (const Planner::Planned &known : planner.planned)
        if (known.origin == query)
            return known.rows;

    const char *earlier_obstacle = std::exchange(planner.obstacle, nullptr);
    int planned_before = planner.planned.size();
    Linear rows = plan_level(planner, &parent, query);
    if (planner.obstacle && !planner.ordered.contains(query) && is_self_contained(query)) {
        rows = {scan_of(recompute_stage(query, std::exchange(planner.obstacle, nullptr)))};
        planner.planned.truncate(planned_before);
    }
    if (planner.obstacle == nullptr && !is_correlated(rows))
        planner.planned.push_back({query, rows});
    planner.obstacle = earlier_obstacle ? earlier_obstacle : planner.obstacle;
    return rows;
}

Linear store(const Frame &frame, const Linear &rows) {
    Linear input = rows;
    Correlation correlation = decorrelate(frame, input);
    return {correlation.scan(frame.add_stage(Stage::Kind::Linear, input, types_of(input)))};
}

bool reads_stage(const Linear &rows, bool (*test)(const Stage *, const void *), const void *argument) {
    pg::Vector<const Stage *> seen;
    return reads_stage(rows, test, argument, seen);
}

Stage *root_stage(Query *query) {
    Planner planner;
    Linear rows = plan_level(planner, nullptr, query);
    if (planner.obstacle)
        return recompute_stage(query, planner.obstacle);
    Stage *stage = stage_for(Stage::Kind::Linear, query);
    for (Block block : rows) {
        block.outputs = list_copy_head(block.outputs, stage->columns.size());
        stage->input.push_back(block);
    }
    return stage;
}

} // namespace trickle::plan
