// A subscription as its own session sees it.
#pragma once

#include "core/changes/frontier.hpp"
#include "live/results/result.hpp"
#include "live/subscribers/token.hpp"

namespace trickle::live {

class Subscriber {
  public:
    /// The current role, in its present scope. It raises unless that may read the query's rows, and keeps no lock.
    Subscriber(const Definition &definition, const Parameters &parameters);

    /// Gives the worker a moment to store the events for what the frontier covers: all of it, or only what can take
    /// away the right to rows. Returns whether it has done the latter, without which nothing may be delivered.
    bool await_worker(const core::Frontier &committed, bool only_guards,
                      core::Microseconds patience = core::second) const;
    std::optional<Result> find_shared() const;
    /// Runs the query under the snapshot, by default the latest, and sets the result's policy version and frontier.
    /// Empty if the query or its policies have just changed.
    std::optional<Rows> fetch(Result &result, Snapshot snapshot = nullptr) const;
    /// Adds the subscription if it is not there, and its result if no other has one. False if the query or its policies
    /// have just changed, so that it takes another Subscriber.
    bool subscribe(int64 subscription) const;

    Definition definition;
    Scope scope;
    Parameters parameters;
    Datum identity = 0;
};

/// For the current role in its present scope. The parameters are a JSON array.
Token new_subscription(const char *name, Datum parameters);
Parameters parameters_for(const Definition &definition, Datum array);

/// Raises unless the token is for the current role in its present scope.
void require_own(const Token &token, const Definition &definition);

} // namespace trickle::live
