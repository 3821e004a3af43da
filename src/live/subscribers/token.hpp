// Resume tokens. One holds all that it takes to subscribe again, so it outlasts its subscription.
#pragma once

#include "live/definition/parameters.hpp"

namespace trickle::live {

/// A place among the events of a result.
struct Place {
    int64 result = 0;
    /// The state of the rows that the last whole diff has left.
    int64 version = 0;
    /// If part of the next diff has been delivered: the version that it leads to, and how many of its events.
    int64 next_version = 0;
    int64 events = 0;
};

struct Token {
    const char *live_query;
    Parameters parameters;
    /// The digest of the security scope that it is for.
    std::string_view scope;
    int64 subscription;
    int64 sequence = 0;
    Place place = {};
    TimestampTz expires_at = 0;
};

/// With the database's present keys.
class TokenSigner {
  public:
    TokenSigner();

    /// Safe in a URL.
    Datum write(const Token &token) const;
    /// Raises TK060 unless this database has signed it.
    Token read(std::string_view text) const;

  private:
    std::string_view signature(std::string_view key, std::string_view body) const;

    Datum instance_;
    /// The present one first.
    pg::Vector<std::string_view> keys_;
};

[[noreturn]] void refuse_token(const char *detail);

} // namespace trickle::live
