#pragma once

#include "engine/aggregates/state_bytes.hpp"
#include "pg/values/values.hpp"
#include "plan/circuit.hpp"

namespace trickle::engine {

/// All that is needed to make an accumulator.
struct AccumulatorType {
    plan::Accumulation kind;
    /// Of its values, with no domain.
    Oid type;
    Oid collation;
    int16 length;
    bool by_value;
    FmgrInfo *compare;

    /// Raises unless the kind can take the type.
    static AccumulatorType of(plan::Accumulation kind, Oid type, Oid collation);
};

/// What a group needs to know of one column to give its aggregates. The state of a change, whose weights may be
/// negative, has the same form as that of a whole group, and adding the two gives the group's new state.
class Accumulator {
  public:
    /// It lives in `context`, and `type` must too. The methods may leave garbage in the current context.
    static Accumulator *create(const AccumulatorType &type, MemoryContext context);

    virtual void add(Datum value, int64 weight) = 0;
    /// Adds a state that write() wrote.
    virtual void absorb(StateReader &state) = 0;
    virtual void write(StateWriter &state) const = 0;
    /// Starts from the result of a group of so many rows, where plan::Fold::is_shown_whole. False if that hides the
    /// state.
    virtual bool resume(Datum /*result*/, Oid /*result_type*/, int64 /*rows*/) { return false; }

    /// Turns a sum of states into that of a whole group, ready to store.
    /// False if what was deleted leaves it unknown, so that the group has to be read again.
    virtual bool settle() { return true; }
    /// For min and max: forgets all. It will be given the group's first values, about so many, with all their ties.
    virtual void start_again(int /*values*/) {}
    virtual pg::NullableValue result(Oid result_type, plan::Statistic statistic) const = 0;

    const AccumulatorType &type() const { return type_; }

  protected:
    Accumulator(const AccumulatorType &type, MemoryContext context) : type_(type), context_(context) {}
    MemoryContext context() const { return context_; }

    template <class Kind>
    static Accumulator *make(const AccumulatorType &type, MemoryContext context) {
        static_assert(alignof(Kind) <= MAXIMUM_ALIGNOF);
        return new (MemoryContextAlloc(context, sizeof(Kind))) Kind(type, context);
    }

  private:
    static Accumulator *create_floats(const AccumulatorType &type, MemoryContext context);
    static Accumulator *create_extreme(const AccumulatorType &type, MemoryContext context);

    const AccumulatorType &type_;
    MemoryContext context_;
};

} // namespace trickle::engine
