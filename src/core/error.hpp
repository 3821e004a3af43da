#pragma once

#include <stdexcept>
#include <string>

namespace trickle::core {

/// The one exception that the core throws on purpose. The fence turns it into a server error.
class Error : public std::runtime_error {
  public:
    /// `sqlstate` and `hint` must be string literals: they outlive the exception.
    Error(const char *sqlstate, const std::string &message, const char *hint)
        : std::runtime_error(message), sqlstate_(sqlstate), hint_(hint) {}

    const char *sqlstate() const { return sqlstate_; }
    const char *hint() const { return hint_; }

  private:
    const char *sqlstate_;
    const char *hint_;
};

} // namespace trickle::core
