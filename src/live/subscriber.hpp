// A subscription as its own session sees it.
#pragma once

#include "live/result.hpp"
#include "live/token.hpp"

namespace trickle::live {

class Subscriber {
  public:
    /// The current role, in its present scope. It raises unless that may read the query's rows, and keeps no lock.
    Subscriber(const Definition &definition, const Parameters &parameters);

    /// Gives the worker a moment to store the events for all that has been committed.
    void await_worker() const;
    std::optional<Result> find_shared(Snapshot snapshot = nullptr) const;
    /// Adds the subscription if it is not there, and its result if no other has one.
    void subscribe(int64 subscription) const;

    Definition definition;
    Scope scope;
    Parameters parameters;
    Datum identity = 0;
};

/// Raises unless the token is for the current role in its present scope.
void require_own(const Token &token, const Definition &definition);

} // namespace trickle::live
