#include "feed/janitor.hpp"

#include "feed/cap.hpp"
#include "feed/rotation.hpp"
#include "feed/slot_cap.hpp"
#include "feed/subscribe.hpp"
#include "pg/process.hpp"
#include "pg/locks.hpp"

extern "C" {
#include "common/pg_prng.h"
}

namespace trickle::feed {

int max_retention = 1024 * 1024;

namespace {

constexpr Size max_bytes_between_visits = Size{16} * 1024 * 1024;

/// How far this process is on its way to the next visit, which is due at 1. It starts at a random place, so that
/// many short sessions call as often as one long one.
std::optional<double> visit_progress;

/// At the last visit, a consumer was past the cap but had had no time to begin.
bool has_spared = false;

} // namespace

void count_written(Size bytes) {
    Size between_visits = std::min(max_bytes_between_visits, static_cast<Size>(max_retention) * 1024 / 4);
    if (!visit_progress)
        visit_progress = pg_prng_double(&pg_global_prng_state);
    *visit_progress += static_cast<double>(bytes) / static_cast<double>(between_visits);
}

void summon_janitor_if_due() {
    if (visit_progress.value_or(0) < 1)
        return;
    visit_progress = 0;
    if (!pg::start_for_database("janitor", MyDatabaseId))
        ereport(LOG, errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
                errmsg("could not start a trickle janitor, which enforces trickle.max_retention"),
                errhint("Increase max_worker_processes."));
}

void summon_janitor_at_commit() {
    visit_progress = 1;
}

bool tidy(int server_cap) {
    MemoryContext context = pg::make_context("trickle janitor");
    MemoryContext outer = MemoryContextSwitchTo(context);
    bool is_done = true;
    // A transaction each, so that no lock is held for long, and writers move on before a segment is emptied.
    auto step = [&](auto work) {
        ErrorData *error = pg::try_transaction([&] { is_done &= !pg::is_installed() || work(); });
        if (error && !pg::is_busy(error))
            ereport(LOG, errcode(error->sqlerrcode), errmsg("could not tidy the change buffers: %s", error->message));
        is_done &= error == nullptr;
    };

    relieve_slot(server_cap);
    pg::Vector<Oid> sources;
    pg::Vector<Subscription> over_cap;
    step([&] {
        pg::Vector<Source> all = all_sources();
        Excess over = subscriptions_over_cap(all.span(), server_cap);
        has_spared = over.has_spared;
        pg::in_context(context, [&] {
            for (const Source &source : all)
                sources.push_back(source.relation);
            over_cap.append(over.subscriptions);
        });
        return true;
    });
    for (Oid source : sources) {
        step([&] { return remove_if_unused(source); });
        step([&] { return rotate(source, cut_off(source, over_cap.span()) ? Rotation::Now : Rotation::WhenFull); });
        step([&] { return empty_spent_segments(source); });
    }
    MemoryContextSwitchTo(outer);
    MemoryContextDelete(context);
    return is_done;
}

} // namespace trickle::feed

extern "C" PGDLLEXPORT void trickle_janitor_main(Datum database) {
    using namespace trickle;
    // Connecting applies the superuser's own settings, which are not everyone's.
    int server_cap = feed::max_retention;
    pg::connect(DatumGetObjectId(database));
    // What is in the way is usually a transaction that is about to end, such as the one that called.
    auto visit = [&] {
        for (int attempts = 5; !feed::tidy(server_cap) && --attempts > 0;)
            pg::sleep_until(pg::now() + 100 * core::millisecond);
    };
    visit();
    // No write may follow to call another janitor, so one of them stays.
    while (feed::has_spared && pg::try_lock_for_session(pg::Lock::Janitor, InvalidOid)) {
        pg::sleep_until(pg::now() + core::second);
        visit();
    }
}
