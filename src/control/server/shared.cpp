#include "control/server/shared.hpp"

#include "pg/server.hpp"

extern "C" {
#include "commands/dbcommands.h"
}

namespace trickle::control {

namespace {

/// This database, if the transaction has made a token issuer.
std::optional<IssuingDatabase> issuing_at_commit;

/// It needs a transaction.
IssuingDatabase own_entry() {
    IssuingDatabase entry = {MyDatabaseId, {}};
    namestrcpy(&entry.name, get_database_name(MyDatabaseId));
    return entry;
}

/// Puts `entry` in the place of the database `old`. Returns false if that is not listed.
bool replace_entry(Oid old, const IssuingDatabase &entry) {
    auto place = std::ranges::find(http_shared->issuing, old, &IssuingDatabase::oid);
    if (place == http_shared->issuing.end())
        return false;
    *place = entry;
    return true;
}

/// Returns false if there is no room.
bool put_entry(const IssuingDatabase &entry) {
    return with_mutex([&] { return replace_entry(entry.oid, entry) || replace_entry(InvalidOid, entry); });
}

void on_transaction(XactEvent event, void *) {
    if (event == XACT_EVENT_PRE_COMMIT)
        return;
    if (auto entry = std::exchange(issuing_at_commit, std::nullopt); entry && event == XACT_EVENT_COMMIT)
        put_entry(*entry);
}

} // namespace

void install() {
    if (!process_shared_preload_libraries_in_progress)
        return;
    pg::request_shared_area({"trickle http", [] { return sizeof(HttpShared); },
                             [](void *memory, bool is_new) {
                                 http_shared = static_cast<HttpShared *>(memory);
                                 if (is_new)
                                     SpinLockInit(&http_shared->mutex);
                             }});
    RegisterXactCallback(on_transaction, nullptr);
    worker::add_kind(listening);
    worker::add_kind(answering);
}

void enlist_database() {
    if (http_shared)
        with_mutex([] {
            auto &all = http_shared->databases;
            Oid *own = std::find(all.begin(), all.end() - 1, MyDatabaseId);
            std::rotate(all.begin(), own, own + 1);
            all[0] = MyDatabaseId;
        });
}

void list_as_issuing(bool has_issuers) {
    if (!http_shared)
        return;
    if (!has_issuers)
        with_mutex([] { replace_entry(MyDatabaseId, {}); });
    else if (!put_entry(own_entry()))
        ereport(WARNING, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
                errmsg("the JWTs of database \"%s\" are refused, since %zu other databases have token issuers",
                       get_database_name(MyDatabaseId), http_shared->issuing.size()),
                errhint("Drop the token issuers of another database, and then replace one of this database's."));
}

void list_as_issuing_at_commit() {
    if (http_shared)
        issuing_at_commit = own_entry();
    // The survey has the last word: a subtransaction may yet be rolled back.
    worker::survey_at_commit();
}

core::Microseconds follow_issuing_databases() {
    for (const IssuingDatabase &old : with_mutex([] { return http_shared->issuing; }))
        if (OidIsValid(old.oid)) {
            const NameData *name = worker::name_in_service(old.oid);
            with_mutex([&] { replace_entry(old.oid, name ? IssuingDatabase{old.oid, *name} : IssuingDatabase{}); });
        }
    return worker::never;
}

Oid issuing_database(std::string_view name) noexcept {
    return with_mutex([&] {
        Oid found = InvalidOid;
        for (const IssuingDatabase &each : http_shared->issuing)
            if (OidIsValid(each.oid) && (name.empty() || name == NameStr(each.name)) &&
                OidIsValid(std::exchange(found, each.oid)))
                return InvalidOid;
        return found;
    });
}

void define_http_settings() {
    auto integer = [](const char *name, const char *meaning, int &value, int least, int most) {
        DefineCustomIntVariable(name, meaning, nullptr, &value, value, least, most, PGC_SIGHUP, 0, nullptr, nullptr,
                                nullptr);
    };
    auto string = [](const char *name, const char *meaning, char *&value, const char *otherwise) {
        DefineCustomStringVariable(name, meaning, nullptr, &value, otherwise, PGC_SIGHUP, 0, nullptr, nullptr, nullptr);
    };
    HttpConfiguration &own = http_settings;
    integer("trickle.http_port", "Sets the port of the HTTP server. Zero turns it off.", own.port, 0, 65535);
    string("trickle.http_address", "Sets the IP address that the HTTP server listens on.", own.address, "127.0.0.1");
    integer("trickle.http_max_connections", "Sets how many HTTP connections may be open at once.", own.max_connections,
            8, 100'000);
    integer("trickle.http_requests_per_second", "Sets how many HTTP requests each access token may make.",
            own.requests_per_second, 1, 100'000);
    string("trickle.http_cors_origins", "Lists the origins whose pages may read live queries.", own.cors_origins, "");
    string("trickle.http_certificate_file", "Sets the certificate with which the HTTP server speaks TLS.",
           own.certificate_file, "");
    string("trickle.http_key_file", "Sets the private key for that certificate.", own.key_file, "");
}

} // namespace trickle::control
