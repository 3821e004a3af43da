#include "relay/groups/policy.hpp"

#include "pg/fence.hpp"
#include "relay/transformations/group_code.hpp"
#include "relay/groups/checkpoint.hpp"

namespace trickle::relay {

namespace {

using pg::Json;

constexpr const char *policy_names[] = {"pause", "fail", "dynamic", "callback"};

/// Whether the group started after the DDL, and so has never known the tables otherwise.
bool started_after(const Standing &standing, const SchemaVersion &version) {
    const std::optional<core::Frontier> &start = standing.checkpoint.start_frontier;
    if (!start ||
        std::ranges::any_of(version.causes, [&](core::Xid xid) { return xid != start->own_xid && !start->sees(xid); }))
        return false;
    if (!version.causes.empty() && !version.causes.contains(start->own_xid))
        return true;
    // Nothing says which came first, but a mapping that is new to the stream and not to the group did.
    const Selection &selection = standing.selection;
    SchemaVersion before = schema_version_at(standing.group.stream, version.position - 1);
    uint64 known = standing.checkpoint.start_mapping;
    return before.position <= standing.checkpoint.started_at && known == selection.mapping_fingerprint(version.shape) &&
           known != selection.mapping_fingerprint(before.shape);
}

/// Resuming lets a group past failures that it has yet to come to, but not if it would then miss a snapshot.
bool is_tolerated(const Standing &standing, int64 position, bool lacks_rows) {
    return position <= standing.checkpoint.tolerated_through &&
           !(lacks_rows && standing.group.start == Start::Snapshot &&
             position > standing.checkpoint.later_snapshot_position);
}

} // namespace

Policy schema_policy(const pg::Options &options) {
    return static_cast<Policy>(options.keyword("on_schema_change", policy_names));
}

Policy decode_policy(const pg::Options &options) {
    return static_cast<Policy>(options.keyword("on_decode_failure", policy_names));
}

void check_policies(const Group &group) {
    Policy policies[] = {schema_policy(group.options), decode_policy(group.options)};
    const char *callback = group.options.string("callback");
    if (callback ? get_func_rettype(find_group_function(group, callback)) != BOOLOID
                 : std::ranges::count(policies, Policy::Callback) > 0)
        pg::Options::refuse("callback", "Name a function that takes jsonb and returns boolean.");
}

Json describe_change(const Selection &selection, const Table *old, const Table &table, bool has_other_rows) {
    return Json::object({{"change", Json::string(table.is_gone ? "REMOVED"
                                                 : old         ? "ALTERED"
                                                               : "ADDED")},
                         {"previous_relation", Json::string(old ? old->name : nullptr)},
                         {"rows_changed", Json::boolean(has_other_rows)},
                         {"columns", selection.describe_columns(old, table)},
                         {"key", Selection::describe_key(table)}});
}

pg::Vector<News> news_at(const Standing &standing, int64 position) {
    const Selection &selection = standing.selection;
    SchemaVersion version = schema_version_at(standing.group.stream, position);
    pg::Vector<News> news;
    if (version.position != position || position <= standing.checkpoint.started_at || started_after(standing, version))
        return news;
    Shape before = schema_version_at(standing.group.stream, position - 1).shape;
    for (const Table &table : version.shape.tables) {
        const Table *old = before.find(table.root);
        // To a reader, who goes by names, a table that has been replaced has only been altered.
        if (const Table *namesake = version.shape.namesake_of(table);
            namesake && selection.choice_for(namesake->root)) {
            if (table.is_gone && !before.find(namesake->root))
                continue;
            old = old ? old : before.find(namesake->root);
        }
        if (!selection.choice_for(table.root))
            continue;
        // A sync's targets have the columns' exact types.
        bool is_sync = standing.group.is_sync;
        bool has_other_rows = is_sync ? table.has_other_rows : selection.has_other_rows(table);
        if (old && !table.is_gone && !has_other_rows &&
            (is_sync ? selection.mapping_fingerprint({{*old}}) == selection.mapping_fingerprint({{table}})
                     : selection.looks_the_same(*old, table)))
            continue;
        bool is_backfilled = !old && !table.key.empty() && !is_sync && standing.group.start == Start::Snapshot;
        news.push_back({table.name, has_other_rows, describe_change(selection, old, table, has_other_rows),
                        is_backfilled ? table.root : InvalidOid});
    }
    return news;
}

int64 Stop::limit() const {
    return code == pg::group_paused ? position : position - 1;
}

void Stop::raise(const Group &group) const {
    if (code == pg::reseed_required)
        raise_loss(group, detail);
    ereport(ERROR, errcode(code),
            errmsg("%s has stopped at position " INT64_FORMAT ", at %s", group.description(), position,
                   code == pg::decode_failed ? "a change that cannot be decoded" : "a schema change"),
            errdetail("%s", detail),
            errhint(is_undecided
                        ? "Give the group another \"where\", or none, with trickle.alter_group()."
                        : "Call trickle.alter_group() with ACTIVE to go on, or trickle.reset_group() to start again."));
    pg_unreachable();
}

bool Judge::goes_on(Policy policy, const Json &event) const {
    if (policy != Policy::Callback || !may_call_)
        return policy == Policy::Dynamic;
    const Group &group = standing_.group;
    Oid callback = find_group_function(group, group.options.string("callback"));
    return DatumGetBool(call_group_function(group, callback, event.jsonb()).value_or(BoolGetDatum(false)));
}

std::optional<Stop> Judge::on_news(int64 position, std::span<const News> news) const {
    Policy policy = schema_policy(standing_.group.options);
    for (const News &each : position > standing_.checkpoint.tolerated_through ? news : std::span<const News>())
        if (!goes_on(policy, Json::object({{"event", Json::string("SCHEMA")},
                                           {"stream_position", Json::number(position)},
                                           {"relation", Json::string(each.relation)},
                                           {"new", each.body}})))
            return Stop{policy == Policy::Fail ? pg::schema_changed : pg::group_paused, position,
                        psprintf("Table %s has changed.", each.relation)};
    return std::nullopt;
}

std::optional<Stop> Judge::on_failure(int64 position, const char *change_id, const char *detail,
                                      bool lacks_rows) const {
    if (is_tolerated(standing_, position, lacks_rows) ||
        goes_on(decode_policy(standing_.group.options), Json::object({{"event", Json::string("DECODE_FAILED")},
                                                                      {"stream_position", Json::number(position)},
                                                                      {"change_id", Json::string(change_id)},
                                                                      {"detail", Json::string(detail)}})))
        return std::nullopt;
    return Stop{pg::decode_failed, position, psprintf("%s The change is %s.", detail, change_id), lacks_rows};
}

std::optional<Stop> Judge::first_stop_through(int64 position) const {
    Oid stream = standing_.group.stream;
    for (std::optional<SchemaVersion> version = schema_version_after(
             stream, std::max(standing_.checkpoint.tolerated_through, standing_.hold.skipped_through));
         version && version->position <= position; version = schema_version_after(stream, version->position))
        if (std::optional<Stop> stop = on_news(version->position, news_at(standing_, version->position).span()))
            return stop;
    return std::nullopt;
}

std::optional<Stop> known_stop(const Standing &standing) {
    // A group that is to fail is stopped before the marker, and any other after it.
    Hint hint = standing.hint();
    Policy policy = schema_policy(standing.group.options);
    int64 reached = policy == Policy::Callback
                        ? standing.position()
                        : std::max(standing.position(), hint.delivered) + (policy == Policy::Fail);
    if (std::optional<Stop> stop = Judge(standing, false).first_stop_through(reached))
        return stop;
    return known_failure(standing);
}

std::optional<Stop> known_failure(const Standing &standing) {
    Hint hint = standing.hint();
    if (hint.failed_at != 0 && hint.failed_at >= standing.position() &&
        (hint.is_undecided || (!is_tolerated(standing, hint.failed_at, hint.lacks_rows) &&
                               decode_policy(standing.group.options) != Policy::Dynamic)))
        return Stop{pg::decode_failed, hint.failed_at, "A change cannot be decoded.", hint.lacks_rows,
                    hint.is_undecided};
    return std::nullopt;
}

} // namespace trickle::relay
