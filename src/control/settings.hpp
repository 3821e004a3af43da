#pragma once

namespace trickle::control {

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
