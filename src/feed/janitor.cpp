#include "feed/janitor.hpp"

#include "feed/cap.hpp"
#include "feed/cleanup.hpp"
#include "feed/rotation.hpp"
#include "feed/subscribe.hpp"
#include "pg/process.hpp"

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

} // namespace

void count_written(Size bytes) {
    Size between_visits = std::min(max_bytes_between_visits, static_cast<Size>(max_retention) * 1024 / 4);
    if (!visit_progress)
        visit_progress = pg_prng_double(&pg_global_prng_state);
    *visit_progress += static_cast<double>(bytes) / static_cast<double>(between_visits);
}

void summon_janitor_if_due() {
    if (visit_progress.value_or(0) >= 1 && pg::start_for_database("janitor", MyDatabaseId))
        visit_progress = 0;
}

bool tidy() {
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

    pg::Vector<Oid> sources;
    pg::Vector<Subscription> over_cap;
    step([&] {
        pg::Vector<Source> all = all_sources();
        pg::Vector<Subscription> over = subscriptions_over_cap(all.span());
        pg::in_context(context, [&] {
            for (const Source &source : all)
                sources.push_back(source.relation);
            over_cap.append(over);
        });
        return true;
    });
    for (Oid source : sources) {
        step([&] {
            cut_off(source, over_cap.span());
            return remove_if_unused(source);
        });
        step([&] { return rotate(source); });
        step([&] { return empty_spent_segments(source); });
    }
    MemoryContextSwitchTo(outer);
    MemoryContextDelete(context);
    return is_done;
}

} // namespace trickle::feed

extern "C" PGDLLEXPORT void trickle_janitor_main(Datum database) {
    using namespace trickle;
    pg::connect(DatumGetObjectId(database));
    // What is in the way is usually a transaction that is about to end, such as the one that called.
    for (int attempts = 5; !feed::tidy() && --attempts > 0;)
        pg::sleep_until(pg::now() + 100 * core::millisecond);
}
