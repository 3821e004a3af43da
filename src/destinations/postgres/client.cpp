#include "destinations/postgres/client.hpp"

#include <algorithm>
#include <cstring>
#include <optional>
#include <openssl/x509.h>
#include <unistd.h>

namespace trickle::destination::postgres {

namespace {

std::string field_of(const PGresult *result, int field) {
    const char *value = PQresultErrorField(result, field);
    return value ? value : "";
}

std::string quoted(std::string_view text, char quote, std::string_view doubled) {
    std::string out(1, quote);
    for (char byte : text)
        out.append(doubled.find(byte) == std::string_view::npos ? 1 : 2, byte);
    return out + quote;
}

using UrlOptions = std::unique_ptr<PQconninfoOption, void (*)(PQconninfoOption *)>;

/// The items of an option that is a list, from the server's options or else from its url.
std::vector<std::string> items_of(const Host &host, const char *name) {
    const char *list = host.option(name), *url = host.option("url");
    UrlOptions parsed(url ? PQconninfoParse(url, nullptr) : nullptr, PQconninfoFree);
    for (const PQconninfoOption *each = parsed.get(); !list && each && each->keyword; each++)
        list = std::strcmp(each->keyword, name) == 0 ? each->val : nullptr;
    std::vector<std::string> items(1);
    for (char byte : std::string_view(list ? list : ""))
        byte == ',' ? void(items.emplace_back()) : items.back().push_back(byte);
    return items;
}

/// Null leaves it to libpq, which has a file of its own, and checks a server by that even under sslmode=require.
const char *authorities_of(const Host &host) {
    if (host.option("ca_file") || items_of(host, "sslmode")[0] != "verify-full" || getenv("PGSSLROOTCERT"))
        return host.option("ca_file");
    if (const char *home = getenv("HOME");
        home && access((std::string(home) + "/.postgresql/root.crt").c_str(), R_OK) == 0)
        return nullptr;
    const char *chosen = getenv(X509_get_default_cert_file_env());
    return PQlibVersion() >= 160000 ? "system" : chosen ? chosen : X509_get_default_cert_file();
}

constexpr std::string_view own_start = "<<trickle: ", own_end = ">>";

/// Of one that failing_with() has caused, only our own words.
std::string message_of(const PGresult *result) {
    std::string message = field_of(result, PG_DIAG_MESSAGE_PRIMARY);
    std::size_t start = message.find(own_start);
    if (start == message.npos)
        return message;
    start += own_start.size();
    return message.substr(start, message.find(own_end, start) - start);
}

} // namespace

/// The row's number keeps the planner from computing it.
std::string failing_with(std::string_view message) {
    return "(" + quoted_literal(std::string(own_start).append(message).append(own_end)) + " || r.n)::boolean";
}

const char *check_url(const char *url) {
    UrlOptions parsed(PQconninfoParse(url, nullptr), PQconninfoFree);
    bool is_sound = parsed != nullptr;
    for (const PQconninfoOption *each = parsed.get(); is_sound && each->keyword; each++)
        is_sound = !each->val || std::ranges::count(connection_options, std::string_view(each->keyword)) > 0;
    return is_sound ? nullptr
                    : "Write it as in postgresql://host:5432/database?sslmode=verify-full. The user and the password "
                      "go in a user mapping.";
}

ServerError::ServerError(const PGresult *result)
    : Failure(message_of(result)),
      sqlstate(field_of(result, PG_DIAG_SQLSTATE)), constraint{field_of(result, PG_DIAG_SCHEMA_NAME),
                                                               field_of(result, PG_DIAG_TABLE_NAME),
                                                               field_of(result, PG_DIAG_CONSTRAINT_NAME)} {}

bool ServerError::is_of_data() const {
    // Data, constraints, WITH CHECK OPTION, limits such as an index's, and what triggers raise.
    constexpr std::string_view classes[] = {"22", "23", "44", "54", "09", "27", "P0"};
    return std::ranges::count(classes, std::string_view(sqlstate).substr(0, 2)) > 0;
}

TrickleText Result::value(int row, int column) const {
    if (PQgetisnull(get(), row, column))
        return {};
    return {PQgetvalue(get(), row, column), static_cast<std::size_t>(PQgetlength(get(), row, column))};
}

Client::Client(const Host &host) : host_(host) {
    const char *password = host.option("password"), *certificate = host.option("cert_file");
    bool needs_password = !host.sync.is_trusted && !certificate;
    constexpr const char *no_password =
        "a role that is not a superuser needs a password in its user mapping, and a server that asks for it";
    if (needs_password && (!password || !*password))
        throw Failure(no_password);
    connect();
    if (needs_password && !PQconnectionUsedPassword(connection()))
        throw Failure(no_password);
    PQsetNoticeProcessor(
        connection(), [](void *, const char *) {}, nullptr);
    if (PQsetnonblocking(connection(), 1) != 0 || !PQenterPipelineMode(connection()))
        fail();
}

/// libpq goes on to the next host only when one refuses, so here each gets its share of the time.
void Client::connect() {
    std::vector<std::string> hosts = items_of(host_, "host"), ports = items_of(host_, "port");
    // With no choice of hosts, a default of read only does no harm: begin() overrides it.
    if (hosts.size() == 1 || (ports.size() != 1 && ports.size() != hosts.size()))
        return connect_to(nullptr, nullptr, "primary", timeout_);
    // libpq takes an empty value for none, which would leave it the whole list.
    if (ports.size() > 1)
        std::ranges::replace(ports, std::string(), std::string("5432"));
    std::string failures;
    for (std::size_t i = 0; i < hosts.size(); i++)
        try {
            return connect_to(hosts[i].c_str(), ports[i % ports.size()].c_str(), "read-write", timeout_ / hosts.size());
        } catch (const Failure &failure) {
            host_.pause();
            append(failures, failure.what(), "; ");
        }
    throw Failure(failures);
}

void Client::connect_to(const char *host, const char *port, const char *kind, Milliseconds timeout) {
    std::vector<const char *> names, values;
    auto add = [&](const char *name, const char *value) {
        if (value)
            names.push_back(name), values.push_back(value);
    };
    // Later ones win. Only the first dbname is expanded, so the option of that name cannot bring in others.
    add("sslmode", host_.option("ca_file") ? "verify-full" : nullptr);
    add("target_session_attrs", kind);
    add("dbname", host_.option("url") ? host_.option("url") : "postgresql://");
    for (const char *name : connection_options)
        add(name, host_.option(name));
    add("host", host);
    add("port", port);
    add("user", host_.option("user"));
    add("password", host_.option("password"));
    add("sslrootcert", authorities_of(host_));
    // Left out, these would be the server's own certificate and ticket.
    add("sslcert", host_.option("cert_file") || host_.sync.is_trusted ? host_.option("cert_file") : "/dev/null/none");
    add("sslkey", host_.option("key_file"));
    add("gssencmode", host_.sync.is_trusted ? nullptr : "disable");
    add("client_encoding", "UTF8");
    add("application_name", "trickle sync");
    names.push_back(nullptr), values.push_back(nullptr);

    connection_.reset(PQconnectStartParams(names.data(), values.data(), 1));
    Clock::time_point deadline = Clock::now() + timeout;
    for (PostgresPollingStatusType status = PGRES_POLLING_WRITING; status != PGRES_POLLING_OK;
         status = PQconnectPoll(connection())) {
        if (status == PGRES_POLLING_FAILED || PQstatus(connection()) == CONNECTION_BAD)
            fail();
        host_.await(PQsocket(connection()), status == PGRES_POLLING_READING ? TRICKLE_READABLE : TRICKLE_WRITABLE,
                    deadline);
    }
}

void Client::fail() const {
    std::string_view message = PQerrorMessage(connection());
    throw Failure(std::string(message.substr(0, message.find('\n'))));
}

void Client::send(const std::string &sql, const Parameters &parameters) {
    std::vector<const char *> values;
    std::vector<int> sizes, formats(parameters.size(), 1);
    for (const std::string &parameter : parameters) {
        values.push_back(parameter.data());
        sizes.push_back(static_cast<int>(parameter.size()));
    }
    if (!PQsendQueryParams(connection(), sql.c_str(), static_cast<int>(values.size()), nullptr, values.data(),
                           sizes.data(), formats.data(), 0))
        fail();
}

std::vector<Result> Client::finish(bool is_busy) {
    Clock::time_point deadline = Clock::now() + timeout_;
    auto await = [&](int events) {
        host_.await(PQsocket(connection()), events, deadline);
        if (!PQconsumeInput(connection()))
            fail();
    };
    if (!PQpipelineSync(connection()))
        fail();
    for (int left; (left = PQflush(connection())) != 0;)
        left < 0 ? fail() : await(TRICKLE_READABLE | TRICKLE_WRITABLE);
    if (is_busy) {
        host_.meanwhile();
        deadline = Clock::now() + timeout_;
    }

    std::vector<Result> results;
    std::optional<ServerError> error;
    for (;;) {
        while (PQisBusy(connection()))
            await(TRICKLE_READABLE);
        Result result(PQgetResult(connection()));
        if (PQstatus(connection()) == CONNECTION_BAD)
            fail();
        ExecStatusType status = PQresultStatus(result.get());
        if (result.get() == nullptr)
            continue;
        if (status == PGRES_PIPELINE_SYNC)
            break;
        if (status == PGRES_FATAL_ERROR && !error) {
            error.emplace(result.get());
            passed_ = results.size();
        }
        results.push_back(std::move(result));
    }
    if (error)
        throw ServerError(*error);
    return results;
}

Result Client::run(const std::string &sql, const Parameters &parameters) {
    send(sql, parameters);
    return std::move(finish().back());
}

/// The settings are local, for the sake of a pooler.
void Client::begin() {
    timeout_ = host_.timeout();
    send("BEGIN ISOLATION LEVEL READ COMMITTED READ WRITE");
    send(R"(SELECT pg_catalog.set_config(name, value, true) FROM (VALUES
        ('TimeZone', 'UTC'), ('DateStyle', 'ISO, MDY'), ('IntervalStyle', 'postgres'), ('extra_float_digits', '1'),
        ('bytea_output', 'hex'), ('lc_monetary', 'C'), ('xmloption', 'content'), ('array_nulls', 'on'),
        ('enable_seqscan', 'off'), ('enable_hashjoin', 'off'), ('enable_mergejoin', 'off'), ('jit', 'off'),
        ('work_mem', '32MB'), ('row_security', 'off'), ('lock_timeout', $1), ('idle_in_transaction_session_timeout', $2),
        ('statement_timeout', '0'), ('transaction_timeout', '0'),
        ('synchronous_commit', pg_catalog.replace(pg_catalog.current_setting('synchronous_commit'), 'off', 'local'))
        ) AS s (name, value) WHERE pg_catalog.current_setting(name, true) IS NOT NULL)",
         {std::to_string(timeout_.count()), std::to_string((2 * timeout_ + std::chrono::minutes(1)).count())});
}

std::string quoted_name(std::string_view name) {
    return quoted(name, '"', "\"");
}

std::string quoted_literal(std::string_view text) {
    return "E" + quoted(text, '\'', "'\\");
}

} // namespace trickle::destination::postgres
