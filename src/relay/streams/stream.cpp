#include "relay/streams/stream.hpp"

#include "pg/fence.hpp"
#include "relay/control.hpp"
#include "pg/values/options.hpp"
#include "pg/catalog/guards.hpp"
#include "feed/consumers/consumer.hpp"
#include "pg/session/locks.hpp"

namespace trickle::relay {

namespace {

const ControlTable<Stream> streams("stream", [](Stream &row, pg::Columns &column) {
    column("stream", row.view);
    column("tables", row.tables);
    column("publication", row.publication);
    column("resume_window", row.resume_window, INTERVALOID);
    column("window_consumer", row.window_consumer);
    column("restored_tables", row.restored_tables);
});

const ControlTable<Progress> progresses("progress", [](Progress &row, pg::Columns &column) {
    column("stream", row.stream);
    column("epoch", row.epoch);
    column("head", row.head);
    column("changes", row.changes);
    column("bytes", row.bytes);
    column("commit_lsn", row.commit_lsn, PG_LSNOID);
    column("retained_after", row.retained_after);
    column("window_after", row.window_after);
    column("restarted_at", row.restarted_at);
    column("restart_reason", row.restart_reason);
    column("error", row.error);
    column("is_denied", row.is_denied);
    row.identity.bind(column);
    column("retained_since", row.retained_since, TIMESTAMPTZOID);
    column.null_if_empty("standbys", row.standbys);
});

bool has_negative_part(const Interval &interval) {
    return interval.month < 0 || interval.day < 0 || interval.time < 0;
}

} // namespace

Datum parse_resume_window(const char *text) {
    auto parse = [](const char *interval) {
        return DirectFunctionCall3(interval_in, CStringGetDatum(interval), InvalidOid, Int32GetDatum(-1));
    };
    Datum window = 0;
    if (pg::attempt([&] { window = parse(text ? text : "1 hour"); }) || has_negative_part(*DatumGetIntervalP(window)) ||
        DatumGetBool(DirectFunctionCall2(interval_gt, window, parse("100 years"))))
        pg::Options::refuse("resume_window", "Give an interval from '0s' to '100 years'.");
    return window;
}

std::optional<Stream> find_stream(Oid view, Snapshot snapshot) {
    return streams.find({view}, snapshot);
}

std::optional<Stream> find_stream(const char *name) {
    if (strlen(name) >= NAMEDATALEN)
        return std::nullopt;
    return find_stream(get_relname_relid(name, get_namespace_oid(streams_schema, false)));
}

pg::Vector<Stream> all_streams() {
    return streams.select({});
}

feed::ConsumerId add_stream_consumers(Oid view) {
    feed::add_consumer({view, feed::ConsumerKind::Stream});
    return feed::add_consumer({InvalidOid, feed::ConsumerKind::ResumeWindow, view});
}

void store_stream(const Stream &stream) {
    streams.put(stream);
}

Progress get_progress(Oid stream, Snapshot snapshot) {
    return progresses.find({stream}, snapshot).value_or(Progress{stream});
}

void store_progress(const Progress &progress) {
    pg::check_invariant("a stream's head only moves on, under its Order lock", [&] {
        return pg::is_locked(pg::Lock::Order, progress.stream, ExclusiveLock) &&
               progress.head >= get_progress(progress.stream).head;
    });
    progresses.put(progress);
}

void remove_stream_rows(Oid view) {
    for (const char *table :
         {"stream", "progress", "epoch", "alteration", "envelope", "shape", "snapshot", "snapshot_batch"})
        pg::CatalogTable::named(table).remove({view});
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
