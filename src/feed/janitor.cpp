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

constexpr core::Microseconds visit_period = 60 * core::second;
int configured_cap = 1024 * 1024;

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
    worker::Task(janitor).summon();
}

bool note_server_cap(int *value, void **, GucSource source) {
    configured_cap = source <= PGC_S_ARGV ? *value : configured_cap;
    return true;
}

int server_cap() {
    return configured_cap;
}

namespace {

/// It leaves for later what it would have to wait for.
worker::Round tidy(const worker::Run &run) {
    MemoryContext context = CurrentMemoryContext;
    // A consumer was past the cap, but had had no time to begin.
    bool has_spared = false;
    bool is_done = true;
    // A transaction each, so that no lock is held for long, and writers move on before a segment is emptied.
    auto step = [&](auto work) {
        ErrorData *error = pg::try_transaction([&] { is_done &= !pg::is_usable() || work(); });
        if (error && !pg::is_busy(error))
            ereport(LOG, errcode(error->sqlerrcode), errmsg("could not tidy the change buffers: %s", error->message));
        is_done &= error == nullptr;
    };

    relieve_slot(server_cap());
    pg::Vector<Oid> sources;
    pg::Vector<Subscription> over_cap;
    step([&] {
        pg::Vector<Source> all = all_sources();
        Excess over = subscriptions_over_cap(all.span(), server_cap());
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
    if (!is_done || has_spared)
        return worker::Round::after(run.is_summoned ? 100 * core::millisecond : core::second);
    return sources.empty() ? worker::Round{} : worker::Round::after(visit_period);
}

void keep_janitor() {
    if (pg::is_usable() && !all_sources().empty())
        worker::Task(janitor).summon_by(pg::now() + visit_period);
}

} // namespace

const worker::Kind janitor = {.name = "janitor", .run = tidy, .survey = keep_janitor, .can_run_alone = true};

} // namespace trickle::feed
