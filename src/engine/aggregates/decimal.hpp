#pragma once

#include "engine/aggregates/digits.hpp"

namespace trickle::engine {

/// A sum of numerics, in the base of their binary form. A numeric has 131,072 digits before the point and 16,383
/// after it, but the server's aggregates go past both on the way to a result.
class Decimal : public Digits<10'000> {
  public:
    using Digits::Digits;
    /// Of a finite numeric, in the current context.
    static Decimal of(Datum number);

    void add_square(const Decimal &other, int64 weight);

    /// Appends it as the server's aggregates send their sums between processes.
    void send(StringInfo message, int32 scale) const;
    /// Null if it is too large. It must have no digits past the scale.
    pg::NullableValue to_numeric(int32 scale) const;

  private:
    static void send(const Plain &number, StringInfo message, int32 scale, int bytes_per_field);
};

} // namespace trickle::engine
