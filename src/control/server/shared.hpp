// What the HTTP server shows of itself. Its *front* has the sockets and no database, and submits each request as a job
// to a worker in the database that the token names.
#pragma once

#include "pg/session/shared_memory.hpp"
#include "worker/task.hpp"

namespace trickle::control {

extern const worker::Kind listening;
extern const worker::Kind answering;

struct IssuingDatabase {
    /// Invalid for a free place.
    Oid oid;
    NameData name;
};

struct HttpShared {
    slock_t mutex;
    /// Why it is not listening. Empty if it is.
    std::array<char, 256> problem;
    /// The latest that are known to have access tokens.
    std::array<Oid, 8> databases;
    /// Those that have token issuers.
    std::array<IssuingDatabase, 128> issuing;
};

/// Null unless the library was preloaded.
inline HttpShared *http_shared = nullptr;

template <class Work>
auto with_mutex(Work work) {
    return pg::with_spinlock(http_shared->mutex, work);
}

void install();
/// Has refusals that name no database recorded in this one too.
void enlist_database();

/// Tells the front whether this database has token issuers.
void list_as_issuing(bool has_issuers);
/// The same for one that is getting an issuer, so that a request right after the commit finds it.
void list_as_issuing_at_commit();
/// For the launcher: keeps that list true when a database is renamed or dropped.
core::Microseconds follow_issuing_databases();

/// HttpSettings::issuing_database. It needs no database or transaction.
Oid issuing_database(std::string_view name) noexcept;

/// trickle.http_…
struct HttpConfiguration {
    int port = 0;
    char *address = nullptr;
    int max_connections = 2000;
    int requests_per_second = 200;
    char *cors_origins = nullptr;
    char *certificate_file = nullptr;
    char *key_file = nullptr;
};
inline HttpConfiguration http_settings;

void define_http_settings();

} // namespace trickle::control
