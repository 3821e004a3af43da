#pragma once

#include "engine/joins/bindings.hpp"

namespace trickle::engine {

inline constexpr pg::ColumnType weight_type{INT8OID};

/// How one term of the product rule reads an input.
enum class Form {
    New,
    Old,
    Change,
    /// For a lookup: the row of nulls that a change puts in the place of a match, or takes away.
    Padding,
};

/// The block with each input in the given form. It returns a weight, then the row.
Query *render_term(const plan::Block &block, const Bindings &bindings, const Form *forms);

} // namespace trickle::engine
