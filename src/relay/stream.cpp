#include "relay/stream.hpp"

#include "pg/fence.hpp"
#include "relay/control.hpp"
#include "relay/options.hpp"
#include "pg/guards.hpp"

namespace trickle::relay {

namespace {

constexpr pg::Catalog streams = control("stream");
constexpr pg::Catalog progresses = control("progress");

bool has_negative_part(const Interval &interval) {
    return interval.month < 0 || interval.day < 0 || interval.time < 0;
}

Stream stream_from(const pg::Row &row) {
    return {row.oid(0),    pg::oid_array_items(row[1]),
            row.string(2), row[3],
            row.oid(4),    row.is_null(5) ? std::nullopt : std::optional(pg::text_array_items(row[5]))};
}

} // namespace

Datum parse_resume_window(const char *text) {
    auto parse = [](const char *interval) {
        return DirectFunctionCall3(interval_in, CStringGetDatum(interval), InvalidOid, Int32GetDatum(-1));
    };
    Datum window = 0;
    if (pg::attempt([&] { window = parse(text ? text : "1 hour"); }) || has_negative_part(*DatumGetIntervalP(window)) ||
        DatumGetBool(DirectFunctionCall2(interval_gt, window, parse("100 years"))))
        Options::refuse("resume_window", "Give an interval from '0s' to '100 years'.");
    return window;
}

std::optional<Stream> find_stream(Oid view, Snapshot snapshot) {
    std::optional<pg::Row> row = streams.find({view}, snapshot);
    return row ? std::optional(stream_from(*row)) : std::nullopt;
}

std::optional<Stream> find_stream(const char *name) {
    if (strlen(name) >= NAMEDATALEN)
        return std::nullopt;
    return find_stream(get_relname_relid(name, get_namespace_oid(streams_schema, false)));
}

pg::Vector<Stream> all_streams() {
    pg::Vector<Stream> all;
    for (const pg::Row &row : streams.select({}))
        all.push_back(stream_from(row));
    return all;
}

void store_stream(const Stream &stream) {
    streams.put({stream.view},
                {stream.view, pg::oid_array(stream.tables.span()), pg::text_or_null(stream.publication),
                 stream.resume_window, stream.window_follower,
                 stream.restored_tables ? pg::text_array(stream.restored_tables->span()) : pg::NullableValue()});
}

Progress get_progress(Oid stream, Snapshot snapshot) {
    std::optional<pg::Row> found = progresses.find({stream}, snapshot);
    if (!found)
        return {stream};
    const pg::Row &row = *found;
    return {.stream = stream,
            .epoch = row.int8(1),
            .home = DatumGetUInt64(row[2]),
            .head = row.int8(3),
            .changes = row.int8(4),
            .bytes = row.int8(5),
            .stamp = DatumGetUInt64(row[6]),
            .retained_after = row.int8(7),
            .window_after = row.int8(8),
            .restarted_at = row.int8(9),
            .restart_reason = row.string(10),
            .error = row.string(11),
            .is_denied = DatumGetBool(row[12])};
}

void store_progress(const Progress &progress) {
    progresses.put({progress.stream}, {progress.stream, Int64GetDatum(progress.epoch), UInt64GetDatum(progress.home),
                                       Int64GetDatum(progress.head), Int64GetDatum(progress.changes),
                                       Int64GetDatum(progress.bytes), UInt64GetDatum(progress.stamp),
                                       Int64GetDatum(progress.retained_after), Int64GetDatum(progress.window_after),
                                       Int64GetDatum(progress.restarted_at), pg::text_or_null(progress.restart_reason),
                                       pg::text_or_null(progress.error), BoolGetDatum(progress.is_denied)});
}

void remove_stream_rows(Oid view) {
    streams.remove({view});
    progresses.remove({view});
    control("alteration").remove({view});
}

void require_reader(Oid stream) {
    if (!pg::is_granted_select(stream))
        ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
                errmsg("permission denied for stream \"%s\"", get_rel_name(stream)),
                errhint("Its owner can GRANT SELECT ON %s.", pg::qualified_name(stream)));
}

void require_stream_owner(Oid stream) {
    if (!pg::owns(RelationRelationId, stream))
        ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
                errmsg("must be owner of stream \"%s\"", get_rel_name(stream)),
                errhint("Do this as its owner, or as a member of that role."));
}

} // namespace trickle::relay
