#include "relay/worker.hpp"

#include "core/hash.hpp"
#include "feed/janitor.hpp"
#include "feed/pending.hpp"
#include "pg/fence.hpp"
#include "pg/locks.hpp"
#include "pg/process.hpp"
#include "relay/capture.hpp"
#include "relay/group.hpp"
#include "relay/hints.hpp"
#include "relay/order.hpp"
#include "relay/readers.hpp"
#include "relay/retention.hpp"
#include "relay/text.hpp"
#include "relay/transformer.hpp"
#include "relay/columns.hpp"
#include "feed/cap.hpp"

namespace trickle::relay {

namespace {

constexpr scheduler::Service relay("relay");
constexpr core::Microseconds retention_period = core::second;
constexpr core::Microseconds readers_patience = 2 * core::second;

/// In the transaction's memory.
pg::Vector<scheduler::Service> due_at_commit;

/// Connecting applies the superuser's own settings, which are not everyone's.
int server_cap = 0;
bool is_cap_overridden = false;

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
    if (is_same_text(progress.error, error.message))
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

void record_loss(const Stream &stream, const char *reason) {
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

void tidy(Oid view) {
    note_failure(view, with_stream(view, true, mend_if_broken));
    // What stops this stops the ordering too, which says so.
    with_stream(view, false, [](const Stream &stream) {
        pg::shorten_lock_waits();
        fit_capture(stream);
    });
    int cap = is_cap_overridden ? server_cap : feed::max_retention;
    for (ErrorData *error : {with_stream(view, false, follow_groups),
                             with_stream(view, true, [&](const Stream &stream) { trim_stream(stream, cap); }),
                             with_stream(view, false, forget_dropped_tables)})
        if (error && !pg::is_busy(error))
            ereport(WARNING, errcode(error->sqlerrcode),
                    errmsg("could not clean up after a stream: %s", error->message));
}

scheduler::Service::Round do_round() {
    static uint64 settled_on = 0;
    static core::Microseconds tidy_at = 0;
    MemoryContext context = CurrentMemoryContext;
    pg::Vector<Oid> views, to_widen;
    uint64 state = 0;
    bool is_tidy_due = pg::now() >= tidy_at, has_transformations = false;
    if (pg::try_transaction([&] {
            state = commit_state();
            views = pg::in_context(context, capturing_streams);
            for (Oid view : views) {
                settled_on = is_asked(pg::Lock::Cut, view) ? 0 : settled_on;
                if (is_asked(pg::Lock::Widen, view))
                    pg::in_context(context, [&] { to_widen.push_back(view); });
            }
            for (const Group &group : is_tidy_due && !views.empty() ? all_groups() : pg::Vector<Group>()) {
                has_transformations |= group.handler != nullptr;
                // One that is damaged must not stop every stream.
                if (group.reader)
                    pg::attempt([&] { readers.look_after(group); });
            }
        }))
        return {};

    for (Oid view : to_widen)
        with_stream(view, false, [](const Stream &stream) {
            pg::shorten_lock_waits();
            capture_all_columns(stream);
        });

    bool has_news = false, has_more = false;
    for (Oid view : state == settled_on ? pg::Vector<Oid>() : views) {
        // What a first pass leaves is nearly always ready for a second, and a reader may be waiting for it.
        Ordered ordered = order(view);
        has_news |= ordered.has_news;
        ordered = ordered.has_more ? order(view) : ordered;
        has_news |= ordered.has_news;
        has_more |= ordered.has_more;
    }
    settled_on = has_more ? 0 : state;
    if (has_transformations || (has_news && transformer.is_running()))
        transformer.summon();
    if (has_news)
        readers.announce_news();
    if (is_tidy_due) {
        std::ranges::for_each(views, tidy);
        tidy_at = pg::now() + retention_period;
    }
    return {!views.empty(), has_news, settled_on};
}

void on_transaction(XactEvent event, void *) {
    if (event == XACT_EVENT_PRE_COMMIT || event == XACT_EVENT_PRE_PREPARE)
        return;
    for (const scheduler::Service &service : std::exchange(due_at_commit, {}))
        if (event == XACT_EVENT_COMMIT)
            service.summon();
}

} // namespace

void install() {
    if (!process_shared_preload_libraries_in_progress)
        return;
    request_hint_memory();
    feed::reading_of = reading_of;
    RegisterXactCallback(on_transaction, nullptr);
    feed::set_ordered_commit_listener([] { relay.summon(); });
    scheduler::add_summoner([] {
        if (!capturing_streams().empty())
            relay.summon();
    });
}

void require_relay() {
    if (scheduler::shared == nullptr)
        ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("streams need the relay, which is not loaded"),
                errhint("Add trickle to shared_preload_libraries, and restart the server."));
}

void summon_at_commit(const scheduler::Service &service) {
    if (scheduler::shared)
        pg::in_context(TopTransactionContext, [&] { due_at_commit.push_back(service); });
}

void summon_relay_at_commit(bool with_transformer) {
    summon_at_commit(relay);
    if (with_transformer)
        summon_at_commit(transformer);
}

void await_relay() {
    require_relay();
    if (relay.settled_on() != commit_state() && !relay.await_round(pg::now() + readers_patience) && !relay.is_running())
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
    return relay.news_count();
}

void await_news(uint64 known_count, core::Microseconds deadline) {
    relay.await_news(known_count, deadline);
}

} // namespace trickle::relay

extern "C" PGDLLEXPORT void trickle_relay_main(Datum database) {
    using namespace trickle;
    relay::server_cap = feed::max_retention;
    relay::relay.serve(DatumGetObjectId(database), [] {
        if (static bool is_first = true; std::exchange(is_first, false)) {
            relay::is_cap_overridden = feed::max_retention != relay::server_cap;
            // Its commit flushes those that it has ordered, so that no crash takes back what a reader has seen.
            SetConfigOption("synchronous_commit", "on", PGC_SUSET, PGC_S_OVERRIDE);
        }
        return relay::do_round();
    });
}
