// Running code as if enum members had other labels.
#pragma once

#include "pg/values/json_values.hpp"

namespace trickle::pg {

void with_labels(std::span<const JsonType::Label> labels, void (*work)(void *), void *argument);

/// While `work` runs, this backend prints the members with these labels. It may be run again, so it must have no effect
/// but its result.
template <class Work>
void with_labels(std::span<const JsonType::Label> labels, Work work) {
    with_labels(
        labels, [](void *argument) { (*static_cast<Work *>(argument))(); }, &work);
}

} // namespace trickle::pg
