// Calling the parts of an aggregate as the executor would, with a state that can be stored.
#pragma once

#include "engine/aggregates/state_bytes.hpp"
#include "engine/rows.hpp"
#include "plan/stages/aggregate.hpp"

namespace trickle::engine {

class Transition {
  public:
    /// `arguments` are the columns of the rows that it takes.
    Transition(const plan::Aggregate &parts, const pg::Vector<int> &arguments, pg::ColumnType result);

    struct State {
        Datum value;
        bool is_null;
        /// The first value that comes is to be the state.
        bool is_unset;
        /// Where it lives.
        MemoryContext context;
    };

    /// Whether the states of parts of a group can be put together.
    bool can_combine() const { return can_combine_; }

    /// These two make a state in the current context.
    State start() const;
    State read(StateReader &bytes);
    void write(const State &state, StateWriter &bytes);

    void feed(State &state, Row row, int64 times);
    void combine(State &state, const State &other);
    /// It may spoil the state.
    pg::NullableValue finish(State &state);

  private:
    /// The state is the first argument.
    void advance(State &state, FunctionCallInfo call);
    Datum invoke(FunctionCallInfo call, MemoryContext state_context);
    State copy(const State &state);

    const plan::Aggregate &parts_;
    pg::Vector<int> arguments_;
    /// All that AggCheckCallContext() looks at.
    WindowAggState *caller_;
    MemoryContext scratch_;
    FunctionCallInfo transition_, combine_, final_, serialize_, deserialize_;
    bool can_combine_ = false;
};

} // namespace trickle::engine
