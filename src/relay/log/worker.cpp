#include "relay/log/worker.hpp"

#include "core/hash.hpp"
#include "feed/consumers/janitor.hpp"
#include "feed/capture/pending.hpp"
#include "pg/fence.hpp"
#include "pg/session/locks.hpp"
#include "pg/session/process.hpp"
#include "relay/streams/capture.hpp"
#include "relay/groups/group.hpp"
#include "relay/groups/checkpoint.hpp"
#include "relay/log/order.hpp"
#include "relay/groups/readers.hpp"
#include "relay/log/retention.hpp"
#include "pg/values/json.hpp"
#include "relay/streams/columns.hpp"
#include "feed/consumers/cap.hpp"
#include "relay/groups/status.hpp"
#include "pg/catalog/carrier.hpp"
#include "relay/streams/definition.hpp"
#include "relay/streams/lifecycle.hpp"
#include "relay/log/epochs.hpp"
#include "feed/promotion.hpp"
#include "relay/partitions/router.hpp"
#include "relay/streams/upgrade.hpp"
#include "feed/wal/slot.hpp"

namespace trickle::relay {

namespace {

constexpr worker::Task relay(relaying);
constexpr core::Microseconds retention_period = core::second;
constexpr core::Microseconds readers_patience = 2 * core::second;

struct RelayState {
    /// The commit_state() for which there is nothing left to order. It is published too.
    uint64 settled_on = 0;
    core::Microseconds tidy_at = 0;
    /// A hash of synchronous_standby_names, as of when the streams last knew their standbys.
    std::optional<uint64> standbys_setting = {};
};

/// Changes whenever a transaction ends. While xmax stands still, transactions only ever leave the list.
uint64 commit_state() {
    core::Frontier frontier = feed::latest_frontier();
    core::Digest digest;
    digest.add(frontier.xmax);
    digest.add(frontier.running.size());
    return digest.value();
}

pg::Vector<Oid> capturing_streams() {
    pg::Vector<Oid> views;
    if (pg::hold_extension())
        for (const Stream &stream : all_streams())
            if (!stream.restored_tables)
                views.push_back(stream.view);
    return views;
}

/// Calls `work(stream)` in a transaction, under the Order lock. A lock that is taken counts as an error.
template <class Work>
ErrorData *with_stream(Oid view, bool needs_retain, Work work) {
    return pg::try_transaction([&] {
        if (!pg::hold_extension())
            return;
        if (!pg::try_lock(pg::Lock::Order, view, ExclusiveLock) ||
            (needs_retain && !pg::try_lock(pg::Lock::Retain, view, ExclusiveLock)))
            ereport(ERROR, errcode(ERRCODE_LOCK_NOT_AVAILABLE), errmsg("the stream is busy"));
        AcceptInvalidationMessages();
        if (std::optional<Stream> stream = find_stream(view); stream && pg::exists(view))
            work(*stream);
    });
}

void record_error(const Stream &stream, const ErrorData &error) {
    Progress progress = get_progress(stream.view);
    if (pg::is_same_text(progress.error, error.message))
        return;
    ereport(WARNING, errcode(error.sqlerrcode), errmsg("stream \"%s\" cannot go on: %s", stream.name(), error.message));
    progress.error = error.message;
    progress.is_denied |= error.sqlerrcode == ERRCODE_INSUFFICIENT_PRIVILEGE;
    store_progress(progress);
}

void note_failure(Oid view, const ErrorData *error) {
    if (error && !pg::is_busy(error))
        with_stream(view, false, [&](const Stream &stream) { record_error(stream, *error); });
}

void mend_if_broken(const Stream &stream) {
    Progress progress = get_progress(stream.view);
    if (!progress.is_broken())
        return;
    pg::shorten_lock_waits();
    begin_history(stream, progress.restart_reason);
}

/// Null unless the slot has been lost.
const char *missing_with_slot(const Stream &stream) {
    XLogRecPtr origin = feed::find_sound_slot().value_or(feed::SlotRecord{}).origin;
    pg::Vector<Oid> tables;
    for (const feed::Subscription &each : feed::subscriptions_of(stream.view))
        if (std::optional<feed::Source> source = feed::find_source(each.source);
            source && source->method == feed::Method::Wal && source->proof != origin && pg::exists(each.source))
            tables.push_back(each.source);
    if (tables.empty())
        return nullptr;
    return psprintf(
        "the replication slot is gone%s, and with it changes to %s that were committed after position " INT64_FORMAT
        " and before %s",
        PG_VERSION_NUM < 170000 ? " (before PostgreSQL 17 none survives a failover)" : "",
        pg::joined(tables, pg::qualified_name), get_progress(stream.view).head,
        timestamptz_to_str(GetCurrentTimestamp()));
}

void record_loss(const Stream &stream, const char *reason) {
    if (const char *missing = missing_with_slot(stream))
        reason = missing;
    ereport(WARNING, errcode(pg::history_lost),
            errmsg("the groups of stream \"%s\" have to be reseeded: %s", stream.name(), reason));
    Progress progress = get_progress(stream.view);
    progress.restarted_at = progress.head + 1;
    progress.restart_reason = reason;
    store_progress(progress);
}

Ordered order(Oid view) {
    Ordered ordered;
    ErrorData *error = with_stream(view, false, [&](const Stream &stream) { ordered = order_transactions(stream); });
    if (error == nullptr)
        return ordered;
    if (error->sqlerrcode == pg::history_lost) {
        with_stream(view, false, [&](const Stream &stream) { record_loss(stream, error->message); });
        error = with_stream(view, true, mend_if_broken);
    }
    note_failure(view, error);
    return {.has_more = true};
}

/// Or a new table could get the OID of one that is gone.
void forget_dropped_tables(Stream stream) {
    if (std::ranges::all_of(stream.tables, pg::exists))
        return;
    stream.tables.keep_if(pg::exists);
    store_stream(stream);
}

/// In a transaction of its own, which a standby gets before any position that it is no longer sure to have. Returns
/// whether the standbys are known.
bool note_standbys(Oid view) {
    bool is_known = false;
    ErrorData *error = with_stream(view, false, [&](const Stream &) {
        Progress progress = get_progress(view);
        // While the proof is still at hand that the promotion has lost nothing.
        bool has_changed = has_moved(progress);
        if (has_changed)
            begin_epoch(progress);
        std::optional<pg::Vector<const char *>> standbys = feed::required_standbys(progress.standbys);
        if ((is_known = standbys.has_value()) && !std::ranges::equal(*standbys, progress.standbys, pg::is_same_text)) {
            progress.standbys = *standbys;
            has_changed = true;
        }
        if (has_changed)
            store_progress(progress);
    });
    return is_known && !error;
}

void tidy(Oid view) {
    note_failure(view, with_stream(view, true, mend_if_broken));
    // What stops this stops the ordering too, which says so.
    with_stream(view, false, [](const Stream &stream) {
        pg::shorten_lock_waits();
        fit_capture(stream);
    });
    for (ErrorData *error :
         {with_stream(view, false, follow_groups),
          with_stream(view, true, [&](const Stream &stream) { trim_stream(stream, feed::server_cap()); }),
          with_stream(view, false, forget_dropped_tables)})
        if (error && !pg::is_busy(error))
            ereport(WARNING, errcode(error->sqlerrcode),
                    errmsg("could not clean up after a stream: %s", error->message));
}

worker::Round do_round(const worker::Run &run) {
    auto &own = run.state<RelayState>();
    uint64 &settled_on = own.settled_on;
    MemoryContext context = CurrentMemoryContext;
    pg::Vector<Oid> views, to_widen;
    uint64 state = 0;
    bool is_tidy_due = pg::now() >= own.tidy_at;
    if (pg::try_transaction([&] {
            state = commit_state();
            views = pg::in_context(context, capturing_streams);
            for (Oid view : views) {
                settled_on = is_asked(pg::Lock::Cut, view) ? 0 : settled_on;
                if (is_asked(pg::Lock::Widen, view))
                    pg::in_context(context, [&] { to_widen.push_back(view); });
            }
        }))
        return worker::Round::idle();
    for (Oid view : to_widen)
        with_stream(view, false, [](const Stream &stream) {
            pg::shorten_lock_waits();
            capture_all_columns(stream);
        });

    if (uint64 setting = core::hash_bytes(GetConfigOption("synchronous_standby_names", false, false));
        is_tidy_due || own.standbys_setting != setting)
        own.standbys_setting =
            std::ranges::count_if(views, note_standbys) == views.size() ? std::optional(setting) : std::nullopt;

    bool has_news = false, has_more = false;
    for (Oid view : state == settled_on ? pg::Vector<Oid>() : views) {
        // What a first pass leaves is nearly always ready for a second, and a reader may be waiting for it.
        Ordered ordered = order(view);
        has_news |= ordered.has_news;
        ordered = ordered.has_more ? order(view) : ordered;
        has_news |= ordered.has_news;
        has_more |= ordered.has_more || ordered.has_insertions;
    }
    settled_on = has_more ? 0 : state;
    worker::publish({settled_on});
    if (is_tidy_due) {
        std::ranges::for_each(views, tidy);
        own.tidy_at = pg::now() + retention_period;
    }
    if (views.empty())
        return {};
    return has_more ? worker::Round::after(worker::idle_period, has_news) : worker::Round::idle(has_news);
}

void survey_streams() {
    if (!capturing_streams().empty())
        relay.summon();
}

} // namespace

/// Its commit flushes those that it has ordered, so that no crash takes back what a reader has seen.
const worker::Kind relaying = {.name = "relay",
                               .run = do_round,
                               .affinity = core::Affinity::Weak,
                               .survey = survey_streams,
                               .commits_synchronously = true};

void install() {
    pg::add_describer(describe_stream);
    install_ddl_handlers();
    pg::add_follower(stream_follower);
    for (auto kind : {feed::ConsumerKind::Group, feed::ConsumerKind::Transformation, feed::ConsumerKind::Sync})
        feed::methods_of(kind) = {report_group, reading_of};
    if (!process_shared_preload_libraries_in_progress)
        return;
    install_upgrade_hook();
    request_hint_memory();
    request_route_memory();
    worker::add_kind(relaying);
    worker::add_kind(transforming);
    feed::set_ordered_commit_listener([] { relay.summon(); });
}

void require_relay() {
    worker::require_pool("streams");
}

void summon_relay_at_commit(bool with_transformer) {
    relay.summon_at_commit();
    if (with_transformer)
        worker::Task(transforming).summon_at_commit();
}

void await_relay() {
    require_relay();
    if (relay.status().notes[0] != commit_state() && !relay.await_round(pg::now() + readers_patience) &&
        !relay.status().is_served)
        ereport(WARNING, errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
                errmsg("the relay is not running, so streams stand still"),
                errhint("Check that max_worker_processes has room for it, and look in the server log."));
}

bool ask_relay(pg::Lock request, Oid stream, bool (*is_done)(void *), void *argument) {
    constexpr core::Microseconds patience = 10 * core::second;
    pg::lock(request, stream, ShareLock);
    bool is_over = false;
    for (core::Microseconds deadline = pg::now() + patience; !is_over && pg::now() < deadline;) {
        relay.await_round(deadline);
        AcceptInvalidationMessages();
        InvalidateCatalogSnapshot();
        if (!(is_over = is_done(argument)))
            pg_usleep(10 * core::millisecond);
    }
    pg::unlock(request, stream, ShareLock);
    return is_over;
}

bool is_asked(pg::Lock request, Oid stream) {
    if (!pg::try_lock(request, stream, ExclusiveLock))
        return true;
    pg::unlock(request, stream, ExclusiveLock);
    return false;
}

uint64 news_count() {
    return relay.status().news_count;
}

void await_news(uint64 known_count, core::Microseconds deadline) {
    relay.await_news(known_count, deadline);
}

} // namespace trickle::relay
