#pragma once

#include "engine/aggregates/state_bytes.hpp"
#include "pg/values/values.hpp"

namespace trickle::engine {

/// An exact sum with no bound on its digits. A numeric has 131,072 before the point and 16,383 after it, but the
/// server's aggregates go past both on the way to a result.
class Decimal {
  public:
    /// Its digits live in `context`.
    explicit Decimal(MemoryContext context) : context_(context) {}
    /// Of a finite numeric, in the current context.
    static Decimal of(Datum number);

    void add(const Decimal &other, int64 weight);
    void add_square(const Decimal &other, int64 weight);
    /// Whether nothing has been added.
    bool is_empty() const { return digits_.empty(); }

    void absorb(StateReader &state);
    void write(StateWriter &state) const;

    /// Appends it as the server's aggregates send their sums between processes.
    void send(StringInfo message, int32 scale) const;
    /// Null if it is too large. It must have no digits past the scale.
    pg::NullableValue to_numeric(int32 scale) const;

  private:
    struct Plain;

    void add_digits(std::span<const int64> digits, int lowest, int64 weight);
    Plain plain() const;

    MemoryContext context_;
    /// In base 10,000, the least first. Each has a sign of its own, so that adding never has to borrow.
    pg::Vector<int64> digits_;
    /// The power of the base that the first digit counts.
    int lowest_ = 0;
};

} // namespace trickle::engine
