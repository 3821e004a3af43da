// A libpq connection in pipeline mode, which never blocks but in the host's wait.
#pragma once

#include "destinations/adapter.hpp"

#include <memory>
#include <vector>

#include <libpq-fe.h>

namespace trickle::destination::postgres {

/// The options of a server that libpq knows by the same names. A url may have these too, and nothing else.
inline constexpr const char *connection_options[] = {"host", "port", "dbname", "sslmode", "target_session_attrs"};

/// Null if it is sound, and else a hint.
const char *check_url(const char *url);

/// A statement has failed, and the connection is still good.
struct ServerError : Failure {
    std::string sqlstate;
    /// The schema, table and name of a constraint that is violated.
    std::vector<std::string> constraint;

    explicit ServerError(const PGresult *result);
    /// Whether a row is at fault, as opposed to the server or its set-up.
    bool is_of_data() const;
};

class Result {
  public:
    explicit Result(PGresult *result) : result_(result, PQclear) {}

    const PGresult *get() const { return result_.get(); }
    int rows() const { return PQntuples(get()); }
    TrickleText value(int row, int column) const;
    /// Empty for null.
    std::string text(int row = 0, int column = 0) const { return PQgetvalue(get(), row, column); }

  private:
    std::unique_ptr<PGresult, void (*)(PGresult *)> result_;
};

/// Each is the binary form of its type, which for text is the text.
using Parameters = std::vector<std::string>;

class Client {
  public:
    explicit Client(const Host &host);

    void send(const std::string &sql, const Parameters &parameters = {});
    /// Returns the results of what has been sent, or throws the first error. `is_busy` lets the host work meanwhile.
    std::vector<Result> finish(bool is_busy = false);
    /// After finish() has thrown, how many statements came before the one that failed.
    std::size_t passed() const { return passed_; }

    /// Returns the result of this statement, which may follow others.
    Result run(const std::string &sql, const Parameters &parameters = {});

    /// Sends BEGIN, and the settings that the rows' texts need.
    void begin();
    /// Until the next begin(), statements may take long.
    void be_patient() { timeout_ = long_timeout; }

  private:
    void connect();
    /// Null stands for what libpq would choose.
    void connect_to(const char *host, const char *port, const char *kind, Milliseconds timeout);
    [[noreturn]] void fail() const;
    PGconn *connection() const { return connection_.get(); }

    const Host &host_;
    std::unique_ptr<PGconn, void (*)(PGconn *)> connection_{nullptr, PQfinish};
    Milliseconds timeout_ = host_.timeout();
    std::size_t passed_ = 0;
};

std::string quoted_name(std::string_view name);
std::string quoted_literal(std::string_view text);

/// A boolean expression that fails with this message, for a row r. SQL has no other way to raise one.
std::string failing_with(std::string_view message);

/// Adds an item to a list.
inline void append(std::string &list, const std::string &item, const char *separator = ", ") {
    list += list.empty() ? item : separator + item;
}

} // namespace trickle::destination::postgres
