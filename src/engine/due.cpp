#include "engine/due.hpp"

#include "plan/dependencies/purity.hpp"
#include "plan/rewrites/threshold.hpp"
#include "plan/stages/block.hpp"

extern "C" {
#include "parser/parse_coerce.h"
}

namespace trickle::engine {

namespace {

constexpr int horizon_seconds = 600;

/// An expression of the time, which is its only column, and the values that it may take with no effect.
struct Watch {
    ExprState *value;
    RowShape shape;
    Const *first;
    /// If not null, it holds for the other harmless values.
    ExprState *is_harmless = nullptr;
};

class Watcher {
  public:
    Watcher(const Program &program, TimestampTz now)
        : program_(program), now_(now), context_(CreateStandaloneExprContext()) {
        context_->ecxt_scantuple =
            MakeSingleTupleTableSlot(RowShape(std::array{pg::ColumnType{TIMESTAMPTZOID}}).descriptor(), &TTSOpsVirtual);
    }

    void add_uses(const plan::Block &block, int input);
    bool is_quiet_at(TimestampTz time);

  private:
    void set_time(TimestampTz time);
    Watch &watch(Node *value);
    void add_comparison(const plan::Block &block, const plan::Comparison &comparison, Node *bound);
    /// The least value in the column that passes the test. Null if there is none.
    Node *least(const plan::Input &input, const Var *column, Node *test) const;

    const Program &program_;
    TimestampTz now_;
    ExprContext *context_;
    RowBuffer time_{1};
    pg::Vector<Watch> watches_;
};

ExprState *prepare(Node *expression) {
    return ExecInitExpr(expression_planner(pg::expr(expression)), nullptr);
}

void Watcher::set_time(TimestampTz time) {
    ResetExprContext(context_);
    time_.set(0, TimestampTzGetDatum(time));
    Row(time_).store_in(context_->ecxt_scantuple);
}

Watch &Watcher::watch(Node *value) {
    set_time(now_);
    Watch added = {prepare(value), RowShape(std::array{pg::ColumnType::of(value)})};
    RowBuffer first(1);
    first.values[0] = ExecEvalExprSwitchContext(added.value, context_, first.nulls);
    added.first = castNode(Const, added.shape.constant(0, first));
    return watches_.push_back(added);
}

Node *Watcher::least(const plan::Input &input, const Var *column, Node *test) const {
    Query *query = pg::make_select();
    pg::add_table_entry(query, input.stage ? program_.storage[input.stage->number].table : input.table, AccessShareLock)
        ->inh = input.with_children;
    pg::list_last_entry(query);
    Node *value = plan::moved(column, 1 - column->varno, 0), *found = nullptr;
    pg::add_output(query, value)->ressortgroupref = 1;
    query->jointree->quals = pg::rewrite(test, [&](Node *node) { return IsA(node, Var) ? value : nullptr; });
    query->sortClause = list_make1(pg::clause_for(pg::default_clause(column->vartype), 1));
    query->limitCount = pg::int8_const(1);
    query->limitOption = LIMIT_OPTION_COUNT;
    MemoryContext outer = CurrentMemoryContext;
    run_whole(query, false, [&](Row row) {
        found = pg::in_context(outer, [&] { return RowShape(std::array{pg::ColumnType::of(value)}).constant(0, row); });
    });
    return found;
}

/// A bound may rise as long as it reaches no stored value.
void Watcher::add_comparison(const plan::Block &block, const plan::Comparison &comparison, Node *bound) {
    Watch &watched = watch(bound);
    const auto *column = reinterpret_cast<Var *>(pg::strip_relabels(comparison.value()));
    const plan::Input *input = IsA(column, Var) ? &block.input_of(column) : nullptr;
    if (!input || !(input->stage || OidIsValid(input->table)) || watched.first->constisnull)
        return;
    Oid value_type = getBaseType(exprType(comparison.value())), bound_type = getBaseType(exprType(bound));
    Oid family = lookup_type_cache(value_type, TYPECACHE_BTREE_OPFAMILY)->btree_opf,
        collation = comparison.test->inputcollid;
    auto operation = [&](Oid left, int16 strategy) { return get_opfamily_member(family, left, bound_type, strategy); };
    if (!op_in_opfamily(comparison.test->opno, family) || collation != column->varcollid ||
        !OidIsValid(operation(value_type, BTGreaterStrategyNumber)) ||
        !OidIsValid(operation(bound_type, BTGreaterStrategyNumber)))
        return;

    Node *first = pg::node(watched.first);
    Node *next = least(*input, column,
                       pg::compare(operation(value_type, BTGreaterEqualStrategyNumber), comparison.value(),
                                   comparison.widened(first, -1), collation));
    List *tests = list_make1(pg::compare(operation(bound_type, BTGreaterStrategyNumber), bound, first, collation));
    if (next)
        tests = lappend(tests, pg::compare(operation(value_type, BTGreaterStrategyNumber), next,
                                           comparison.widened(bound, 1), collation));
    watched.is_harmless = prepare(pg::all_of(tests));
}

void Watcher::add_uses(const plan::Block &block, int input) {
    Node *clock = pg::rewrite(pg::nth(pg::outputs_of(block.inputs[input].stage->recompute.query), 0), [](Node *node) {
        return plan::reads_clock(node) ? coerce_to_target_type(nullptr, pg::ColumnType{TIMESTAMPTZOID}.var(1, 1),
                                                               TIMESTAMPTZOID, exprType(node), exprTypmod(node),
                                                               COERCION_EXPLICIT, COERCE_EXPLICIT_CAST, -1)
                                       : nullptr;
    });
    std::optional<pg::Vector<plan::Comparison>> comparisons = plan::threshold_comparisons(block, input);
    if (!comparisons)
        watch(clock);
    for (const plan::Comparison &comparison : comparisons.value_or(pg::Vector<plan::Comparison>()))
        add_comparison(block, comparison, plan::substitute(comparison.bound(), list_make1(clock)));
}

bool Watcher::is_quiet_at(TimestampTz time) {
    set_time(time);
    return std::ranges::all_of(watches_, [&](const Watch &watched) {
        bool is_null;
        Datum value = ExecEvalExprSwitchContext(watched.value, context_, &is_null);
        if (watched.shape.same({&value, &is_null}, {&watched.first->constvalue, &watched.first->constisnull}))
            return true;
        return watched.is_harmless &&
               DatumGetBool(ExecEvalExprSwitchContext(watched.is_harmless, context_, &is_null)) && !is_null;
    });
}

} // namespace

TimestampTz next_due_time(const Program &program, TimestampTz now) {
    Watcher watcher(program, now);
    for (const plan::Stage *stage : program.circuit.stages)
        for (const plan::Block *block : stage->blocks())
            for (int input = 0; input < block->inputs.size(); input++)
                if (const plan::Stage *read = block->inputs[input].stage;
                    read && read->kind == plan::Stage::Kind::Clock)
                    watcher.add_uses(*block, input);
    int seconds = 0;
    while (seconds < horizon_seconds && watcher.is_quiet_at(now + (seconds + 1) * USECS_PER_SEC))
        seconds++;
    return now + seconds * USECS_PER_SEC;
}

} // namespace trickle::engine
