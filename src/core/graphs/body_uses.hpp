// Finding what the text of a function's body calls and reads.
#pragma once

#include "core/memory.hpp"

#include <span>
#include <string_view>

namespace trickle::core {

struct BodyUse {
    enum class Kind { Function, Relation, Clock };
    Kind kind;
    /// Without its schema.
    const char *name;
};

/// For SQL and PL/pgSQL. Throws if the text cannot be cut into tokens.
std::span<BodyUse> uses_in(std::string_view source, Memory &memory);

} // namespace trickle::core
