#include "control/settings.hpp"

#include "pg/server.hpp"

namespace trickle::control {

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
