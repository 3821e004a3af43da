// The task that keeps a database's live results up to date.
#include "live/keeper.hpp"
#include "live/signals.hpp"
#include "live/subscription.hpp"
#include "pg/catalog.hpp"
#include "pg/locks.hpp"
#include "pg/process.hpp"
#include "pg/text.hpp"

namespace trickle::live {

namespace {

constexpr core::Microseconds expiry_period = 400 * core::millisecond;

struct Keepers {
    pg::Vector<Keeper *> all;
    core::Microseconds expire_at = 0;
    bool has_subscriptions = true;
};

/// Returns whether there is any live query or subscription.
bool list_queries(Keepers &own, MemoryContext lasting) {
    auto &[keepers, expire_at, has_subscriptions] = own;
    if (!pg::hold_extension())
        return false;
    if (pg::now() >= expire_at) {
        has_subscriptions = end_idle_subscriptions();
        expire_at = pg::now() + expiry_period;
    }
    pg::Vector<const char *> names = noticed_queries();
    for (const State &state : all_states())
        names.push_back(state.name);
    for (std::string_view name : names)
        if (std::ranges::find(keepers, name, &Keeper::name) == keepers.end())
            pg::in_context(lasting, [&] { own.all.push_back(Keeper::create(name.data())); });
    return !keepers.empty() || has_subscriptions;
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

worker::Round keep_all(const worker::Run &run) {
    auto &keepers = run.state<Keepers>();
    worker::Round round = worker::Round::after(worker::idle_period);
    bool has_work = true;
    if (pg::try_transaction([&] { has_work = list_queries(keepers, run.context); }))
        return round;
    keepers.all.keep_if([&](Keeper *keeper) {
        if (!keeper->is_due())
            return true;
        bool exists = false;
        ErrorData *error = pg::try_transaction([&] { exists = pg::hold_extension() && keeper->take_turn(); });
        if (error && !pg::is_busy(error))
            pg::try_transaction([&] { record_failure(keeper->name(), *error); });
        round.has_news |= keeper->announce();
        if (error || !exists)
            return keeper->destroy(), false;
        if (keeper->has_work_left())
            requerier.summon();
        return true;
    });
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
