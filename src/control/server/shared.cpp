#include "control/server/shared.hpp"

#include "pg/server.hpp"

namespace trickle::control {

void install() {
    if (!process_shared_preload_libraries_in_progress)
        return;
    pg::request_shared_area({"trickle http", [] { return sizeof(HttpShared); },
                             [](void *memory, bool is_new) {
                                 http_shared = static_cast<HttpShared *>(memory);
                                 if (is_new)
                                     SpinLockInit(&http_shared->mutex);
                             }});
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

Oid issuing_database(std::string_view) noexcept {
    return InvalidOid;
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
