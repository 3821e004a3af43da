#include "sync/definition/settings.hpp"

#include "relay/groups/selection.hpp"

namespace trickle::sync {

namespace {

using pg::Json;
using pg::Options;

constexpr const char *format_names[] = {"json", "columns"};
constexpr const char *schema_policy_names[] = {"pause", "rebuild", "evolve"};

bool is_second(const Options &options, const char *key, const char *first, const char *second) {
    const char *choices[] = {first, second};
    return options.keyword(key, choices) == 1;
}

Size document_limit(const Options &options) {
    constexpr int megabyte = 1024 * 1024;
    int bytes = 16 * megabyte;
    if (const char *given = options.text("max_document_size");
        given && (!parse_int(given, &bytes, GUC_UNIT_BYTE, nullptr) || bytes < 1 || bytes > 200 * megabyte))
        Options::refuse("max_document_size", "Give a size of at most 200MB.");
    return bytes;
}

Options with(const Options &options, const char *key, const Json &value) {
    return options.merged_with(Options(Json::object({{key, value}}).jsonb()));
}

Options by_full_name(const Options &options, const char *option, const relay::Shape &shape) {
    if (!options.has_object(option) && shape.tables.size() == 1)
        return with(pg::Options(), shape.tables[0].name, options.json(option));
    Options given = options.object(option), full = pg::Options();
    for (const char *name : given.keys())
        if (given.has(name))
            full = with(full, relay::table_named(name, shape).name, given.json(name));
    return full;
}

} // namespace

Settings::Settings(const Options &options)
    : options(options), format(1U << options.keyword("format", format_names)),
      quarantines(is_second(options, "on_error", "pause", "quarantine")),
      on_schema_change(static_cast<OnSchemaChange>(options.keyword("on_schema_change", schema_policy_names))),
      resumes_after_failover(is_second(options, "on_failover", "suspend", "resume")),
      replaces_existing(is_second(options, "on_existing", "refuse", "replace")),
      max_rows(options.integer("max_rows", 5000)), timeout(options.milliseconds("timeout", 30'000)),
      max_document_size(document_limit(options)), reconcile_every(options.milliseconds("reconcile_every", 0, 21 * 24)) {
}

Options spelled_out(const Options &options, const relay::Shape &shape, const Endpoint &endpoint) {
    Options full = options;
    for (const char *key : options.keys())
        full = options.has(key) ? full : full.without(key);
    for (const char *option : {"targets", "key", "columns", "transform"})
        if (options.has(option))
            full = with(full, option, by_full_name(options, option, shape).json());
    if (options.has("tables")) {
        pg::Vector<Json> names;
        for (const relay::Table &table : shape.tables)
            names.push_back(Json::string(table.name));
        full = with(full, "tables", Json::array(names));
    }
    const char *usual_format = format_names[std::countr_zero(endpoint.module->formats) % 2];
    if (!options.has("format"))
        full = with(full, "format", Json::string(usual_format));
    if (!(Settings(full).format & endpoint.module->formats))
        Options::refuse("format", psprintf("This destination takes only %s.", usual_format));
    if (full.has("reconcile_every"))
        endpoint.require_reconciliation();
    return full;
}

} // namespace trickle::sync
