#include "engine/sieve.hpp"

#include "plan/sieve.hpp"

namespace trickle::engine {

Sieve::Sieve(Program &program, int source, const RowShape &shape) {
    std::optional<List *> &planned = program.sieves[source];
    if (!planned) {
        Node *condition = plan::sieve_for(program.circuit, program.circuit.sources[source]);
        List *conditions = condition ? make_ands_implicit(expression_planner(pg::expr(condition))) : NIL;
        planned = pg::in_context(program.context, [&] { return pg::copy(conditions); });
    }
    if (*planned == NIL)
        return;
    test_ = ExecInitQual(*planned, nullptr);
    context_ = CreateStandaloneExprContext();
    context_->ecxt_scantuple = MakeSingleTupleTableSlot(shape.descriptor(), &TTSOpsVirtual);
}

bool Sieve::passes(Row row) const {
    if (test_ == nullptr)
        return true;
    row.store_in(context_->ecxt_scantuple);
    return ExecQualAndReset(test_, context_);
}

} // namespace trickle::engine
