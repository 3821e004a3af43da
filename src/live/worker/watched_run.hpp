// What the worker puts around a subscriber's query, which a session has anyway or does not need.
#pragma once

#include "live/subscribers/scope.hpp"

namespace trickle::live {

ErrorData *run_watched(const Definition &definition, const Scope &scope, int timeout, pg::Vector<Oid> &tables_read,
                       void (*work)(void *), void *argument);

/// Runs `work` in the scope and in a subtransaction, within so many milliseconds, and returns its error. It adds the
/// tables that functions read meanwhile, which no query tree shows.
template <class Work>
ErrorData *run_watched(const Definition &definition, const Scope &scope, int timeout, pg::Vector<Oid> &tables_read,
                       Work work) {
    return run_watched(
        definition, scope, timeout, tables_read, [](void *argument) { (*static_cast<Work *>(argument))(); }, &work);
}

} // namespace trickle::live
