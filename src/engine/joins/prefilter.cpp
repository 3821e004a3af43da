#include "engine/joins/prefilter.hpp"

#include "plan/rewrites/prefilter.hpp"

namespace trickle::engine {

Prefilter::Prefilter(Program &program, int source, const RowShape &shape) {
    std::optional<List *> &planned = program.prefilters[source];
    if (!planned) {
        Node *condition = plan::prefilter_for(program.circuit, program.circuit.sources[source]);
        List *conditions = condition ? make_ands_implicit(expression_planner(pg::expr(condition))) : NIL;
        planned = pg::in_context(program.context, [&] { return pg::copy(conditions); });
    }
    if (*planned == NIL)
        return;
    test_ = ExecInitQual(*planned, nullptr);
    context_ = CreateStandaloneExprContext();
    context_->ecxt_scantuple = MakeSingleTupleTableSlot(shape.descriptor(), &TTSOpsVirtual);
}

bool Prefilter::passes(Row row) const {
    if (test_ == nullptr)
        return true;
    row.store_in(context_->ecxt_scantuple);
    return ExecQualAndReset(test_, context_);
}

} // namespace trickle::engine
