// A sync's options.
#pragma once

#include "pg/values/options.hpp"
#include "relay/schemas/shape.hpp"
#include "sync/destination/endpoint.hpp"

namespace trickle::sync {

inline constexpr const char *all_options[] = {"tables",      "targets",         "key",      "columns",
                                              "transform",   "format",          "on_error", "on_schema_change",
                                              "on_failover", "max_rows",        "timeout",  "max_document_size",
                                              "on_existing", "reconcile_every", "migrate"};
inline constexpr std::span<const char *const> stored_options = std::span(all_options).first(14);
inline constexpr std::span<const char *const> mapping_options = std::span(all_options).first(6);

enum class OnSchemaChange { Pause, Rebuild, Evolve };

struct Settings {
    pg::Options options;
    uint32 format;
    bool quarantines;
    OnSchemaChange on_schema_change;
    bool resumes_after_failover;
    bool replaces_existing;
    int max_rows;
    int timeout;
    Size max_document_size;
    /// In milliseconds. Zero if it is reconciled only on request.
    int reconcile_every;

    /// Raises unless they are sound.
    explicit Settings(const pg::Options &options);
};

/// Options as they are stored: tables have their full names, and a value for a sync's only table is under its name.
/// `shape` has the tables that it takes.
pg::Options spelled_out(const pg::Options &options, const relay::Shape &shape, const Endpoint &endpoint);

} // namespace trickle::sync
