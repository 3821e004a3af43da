#pragma once

#include <stdexcept>
#include <string>

namespace trickle::core {

/// The one exception that the core throws on purpose. The fence turns it into a server error.
class Error : public std::runtime_error {
  public:
    /// `sqlstate` and `hint` must be string literals: they outlive the exception.
    Error(const char *sqlstate, const std::string &message, const char *hint, std::size_t position = 0)
        : std::runtime_error(message), sqlstate_(sqlstate), hint_(hint), position_(position) {}

    const char *sqlstate() const { return sqlstate_; }
    const char *hint() const { return hint_; }
    /// The byte of a user's text that is at fault, counted from 1; zero if there is none.
    std::size_t position() const { return position_; }

  private:
    const char *sqlstate_;
    const char *hint_;
    std::size_t position_;
};

} // namespace trickle::core
