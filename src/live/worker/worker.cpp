// The tasks that keep a database's live results up to date: one for all the quick live queries, and one for each that
// is slow, whose number is its consumer's.
#include "live/worker/maintainer.hpp"
#include "live/worker/signals.hpp"
#include "live/subscribers/subscription.hpp"
#include "pg/catalog/catalog.hpp"
#include "pg/session/locks.hpp"
#include "pg/session/process.hpp"
#include "pg/session/snapshots.hpp"
#include "pg/values/json.hpp"

namespace trickle::live {

namespace {

constexpr core::Microseconds expiry_period = 400 * core::millisecond;

struct Maintainers {
    pg::Vector<Maintainer *> all;
    core::Microseconds expire_at = 0;
    bool has_subscriptions = true;
};

/// Returns whether the task has anything to look after. The shared one passes its summons on to the others.
bool list_queries(Maintainers &own, const worker::Run &run) {
    auto &[maintainers, expire_at, has_subscriptions] = own;
    if (!pg::hold_extension())
        return false;
    bool is_shared = !OidIsValid(run.number);
    if (is_shared && pg::now() >= expire_at) {
        has_subscriptions = end_idle_subscriptions();
        expire_at = pg::now() + expiry_period;
    }
    pg::Vector<const char *> names = is_shared ? noticed_queries() : pg::Vector<const char *>();
    pg::Vector<State> states = all_states();
    for (const State &state : states) {
        names.keep_if([&](const char *name) { return strcmp(name, state.name) != 0; });
        if (run.number == (state.is_slow ? state.consumer : InvalidOid))
            names.push_back(state.name);
        else if (is_shared)
            task_of(state).summon();
    }
    for (std::string_view name : names)
        if (std::ranges::find(maintainers, name, &Maintainer::name) == maintainers.end())
            pg::in_context(run.context, [&] { own.all.push_back(Maintainer::create(name.data(), !is_shared)); });
    return !maintainers.empty() || (is_shared && (has_subscriptions || !states.empty()));
}

void record_failure(const char *name, const ErrorData &error) {
    std::optional<State> state = pg::hold_extension() && pg::try_lock(pg::Lock::Live, lock_number(name), ExclusiveLock)
                                     ? find_state(name)
                                     : std::nullopt;
    if (!state || pg::is_same_text(state->error, error.message))
        return;
    ereport(WARNING, errcode(error.sqlerrcode), errmsg("live query \"%s\" cannot go on: %s", name, error.message));
    state->error = error.message;
    store_state(*state);
}

/// In one transaction and under one snapshot, so that results which one write changes are stored together. Returns
/// whether that has committed.
bool take_turns(std::span<Maintainer *const> due) {
    const Maintainer *at_work = due[0];
    ErrorData *error = pg::try_transaction([&] {
        if (!pg::hold_extension())
            return void(at_work = nullptr);
        // The other live queries wait for each turn.
        pg::shorten_lock_waits();
        pg::Vector<Maintainer *> ready;
        for (Maintainer *maintainer : due)
            if (at_work = maintainer; maintainer->begin_turn())
                ready.push_back(maintainer);
        if (ready.empty())
            return;
        pg::push_statement_snapshot();
        pg::wait_point("live_snapshot");
        for (Maintainer *maintainer : ready)
            at_work = maintainer, maintainer->take_turn();
        PopActiveSnapshot();
        for (Maintainer *maintainer : ready)
            at_work = maintainer, maintainer->end_turn();
    });
    if (error && at_work && !pg::is_busy(error))
        pg::try_transaction([&] { record_failure(at_work->name(), *error); });
    return !error && at_work;
}

worker::Round keep_all(const worker::Run &run) {
    auto &maintainers = run.state<Maintainers>();
    worker::Round round = worker::Round::idle();
    bool has_work = true;
    if (pg::try_transaction([&] { has_work = list_queries(maintainers, run); }))
        return round;
    auto serve = [&](std::span<Maintainer *const> due) {
        bool has_committed = due.empty() || take_turns(due);
        for (Maintainer *maintainer : due) {
            round.has_news |= maintainer->announce();
            if (!has_committed || maintainer->is_over()) {
                maintainers.all.keep_if([&](const Maintainer *other) { return other != maintainer; });
                maintainer->destroy();
            } else if (maintainer->has_work_left()) {
                worker::Task(requerying, run.number).summon();
            }
        }
    };
    pg::Vector<Maintainer *> together, alone;
    for (Maintainer *maintainer : maintainers.all)
        if (maintainer->is_due())
            (maintainer->is_settled() ? together : alone).push_back(maintainer);
    serve(together.span());
    for (Maintainer *maintainer : alone)
        serve({&maintainer, 1});
    round.is_idle = std::ranges::none_of(maintainers.all, &Maintainer::is_polled);
    return has_work ? round : worker::Round{};
}

void survey_queries() {
    if (pg::hold_extension() && !(all_states().empty() && noticed_queries().empty()))
        requerier.summon();
}

} // namespace

const worker::Kind requerying = {
    .name = "live", .run = keep_all, .affinity = core::Affinity::Strong, .survey = survey_queries};

} // namespace trickle::live
