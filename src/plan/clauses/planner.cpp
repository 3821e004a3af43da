#include "plan/clauses/planner.hpp"

#include "plan/stages/block.hpp"
#include "plan/clauses/correlation.hpp"
#include "plan/limits.hpp"
#include "plan/stages/native.hpp"
#include "plan/dependencies/relations.hpp"

namespace trickle::plan {

namespace {

// The limits in docs/queries.md.
constexpr int max_depth = 100;
constexpr int max_stages = 500;
constexpr int max_inputs = 100;
constexpr int max_blocks = 20'000;
constexpr int max_expression_size = 100'000;
constexpr int max_megabytes = 128;
constexpr int free_bytes_per_node = 512;

/// Past these, rows are stored rather than merged, because merging would multiply the work of planning.
constexpr int max_merged_blocks = 16;
constexpr int max_merged_inputs = 24;
/// A changed row meets itself in each further read of its table, as an old and a new row, which doubles the work.
constexpr int max_merged_reads = 8;
/// A merged expression is copied to each of its uses, which in nested subqueries is exponential.
constexpr int max_merged_expression_size = 1000;

bool is_self_contained(Query *query) {
    return !pg::any_node(query, [](Node *node, int depth) {
        if (IsA(node, Var))
            return static_cast<int>(castNode(Var, node)->varlevelsup) >= depth;
        const auto *entry = reinterpret_cast<RangeTblEntry *>(node);
        return IsA(node, RangeTblEntry) && entry->rtekind == RTE_CTE && static_cast<int>(entry->ctelevelsup) >= depth;
    });
}

/// How often the table or stage that is read most is read by a join of the two.
int most_reads(const pg::Vector<Input> &inputs, const pg::Vector<Input> &others) {
    int most = 0;
    for (const Input &input : inputs) {
        auto is_same = [&](const Input &other) {
            return !other.has_one_row() && other.stage == input.stage && other.table == input.table;
        };
        if (input.stage || OidIsValid(input.table))
            most = std::max(most, static_cast<int>(std::ranges::count_if(inputs, is_same) +
                                                   std::ranges::count_if(others, is_same)));
    }
    return most;
}

Linear plan_level(Planner &planner, const Frame *parent, Query *query) {
    check_stack_depth();
    Frame frame{planner, parent, query};
    check_limit(frame.depth, max_depth, "levels of subqueries and outer joins");
    return plan_select(frame);
}

void add_stages_behind(const Linear &rows, pg::Vector<const Stage *> &stages) {
    for (const Block &block : rows)
        for (const Input &input : block.inputs)
            if (input.stage && !stages.contains(input.stage))
                add_stages_behind(stages.push_back(input.stage)->input, stages);
}

} // namespace

void Planner::check_memory() const {
    constexpr int64 megabyte = 1 << 20;
    auto used = static_cast<int64>(MemoryContextMemAllocated(CurrentMemoryContext, false) - memory_uncounted);
    check_limit(used / megabyte, max_megabytes, "MB of memory to be planned");
}

int largest_output(const Linear &rows) {
    int largest = 0;
    for (const Block &block : rows)
        for (Node *output : pg::each<Node>(block.outputs)) {
            int size = 0;
            pg::each_node(IsA(output, RowExpr) ? nullptr : output, [&](Node *, int) { size++; });
            largest = std::max(largest, size);
        }
    return largest;
}

bool is_too_wide_to_repeat(const Linear &rows) {
    return std::ranges::any_of(rows, [](const Block &block) {
        return std::ranges::count_if(block.inputs, &Input::stage) > max_merged_reads ||
               most_reads(block.inputs, block.inputs) > max_merged_reads;
    });
}

void Frame::give_up(const char *obstacle) const {
    if (planner.obstacle == nullptr)
        planner.obstacle = obstacle;
}

Stage *Frame::add_stage(Stage::Kind kind, const Linear &input, pg::Vector<pg::ColumnType> columns) const {
    check_limit(++planner.stage_count, max_stages, "stages");
    planner.check_memory();
    auto *stage = pg::make<Stage>(kind);
    stage->input = input;
    stage->columns = columns;
    for (int i = 1; i <= columns.size(); i++)
        stage->names.push_back(psprintf("c%d", i));
    return stage;
}

void Frame::join(const Linear &given, const Scope::Bindings &bindings) {
    int inputs = given[0].inputs.size(), own_inputs = scopes[0].input_count();
    int size = largest_output(given);
    check_limit(size, max_expression_size, "operations in one expression");
    int blocks = scopes.size() > 1 && given.size() > 1 ? scopes.size() * given.size() : 0;
    bool is_too_large = blocks > max_merged_blocks || blocks * (own_inputs + inputs) > 2 * max_merged_inputs ||
                        (inputs > 1 && own_inputs > 0 && own_inputs + inputs > max_merged_inputs) ||
                        size > max_merged_expression_size;
    is_too_large |= inputs > 1 && own_inputs > 0 &&
                    most_reads(given[0].inputs, scopes[0].inputs()) > max_merged_reads &&
                    can_store(types_of(given).span());
    Linear rows = is_too_large && can_be_stored(given) ? store(*this, given) : given;
    check_limit(planner.block_count += scopes.size() * rows.size(), max_blocks,
                "joins, with those over UNION ALL multiplied out");

    Scopes joined;
    for (const Scope &scope : scopes)
        for (const Block &block : rows) {
            Scope &next = joined.push_back(scope.copy());
            next.bind(bindings, next.merge(block));
            planner.check_memory();
        }
    scopes = joined;
    check_width();
}

void Frame::check_width() const {
    planner.check_memory();
    for (const Scope &scope : scopes)
        check_limit(scope.input_count(), max_inputs, "tables in one join");
}

List *Frame::join(const Linear &rows) {
    int entry = new_entry();
    pg::Vector<pg::ColumnType> types = types_of(rows);
    join(rows, {{entry, types.size()}});
    return vars_for(types.span(), entry);
}

List *Frame::restart_with(const Linear &rows, int entry) {
    scopes = {};
    for (const Block &block : rows)
        scopes.push_back(Scope(is_side, block, {{entry, list_length(block.outputs)}}));
    return vars_for(types_of(rows).span(), entry);
}

Linear plan_subquery(const Frame &parent, Query *query) {
    Planner &planner = parent.planner;
    if (const Planner::Planned *known = planner.find(query))
        return known->rows;

    // A recursion that only an outer LIMIT ends must be seen for what it is.
    bool has_from = query->rtable != NIL || query->hasTargetSRFs;
    if (has_from && !planner.ordered.contains(query) && !(query->hasRecursive && is_self_contained(query)) &&
        is_pure_function(query))
        return {call_of(query)};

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

pg::Vector<const Stage *> stages_behind(const Linear &rows) {
    pg::Vector<const Stage *> stages;
    add_stages_behind(rows, stages);
    return stages;
}

bool can_be_stored(const Linear &rows) {
    auto is_unfinished = [](const Stage *stage) {
        return stage->kind == Stage::Kind::Fixpoint && stage->input.empty();
    };
    return !is_correlated(rows) && std::ranges::none_of(stages_behind(rows), is_unfinished);
}

Stage *root_stage(Query *query) {
    Planner planner;
    planner.memory_uncounted = MemoryContextMemAllocated(CurrentMemoryContext, false);
    pg::each_node(query, [&](Node *, int) { planner.memory_uncounted += free_bytes_per_node; });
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
