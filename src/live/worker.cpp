// The process that keeps a database's live results up to date.
#include "live/keeper.hpp"
#include "live/signals.hpp"
#include "live/subscription.hpp"
#include "pg/catalog.hpp"
#include "pg/locks.hpp"
#include "pg/process.hpp"
#include "relay/text.hpp"

namespace trickle::live {

namespace {

constexpr core::Microseconds expiry_period = 400 * core::millisecond;

pg::Vector<Keeper *> keepers;

/// Returns whether there is any live query or subscription.
bool list_queries() {
    static core::Microseconds expire_at = 0;
    static bool has_subscriptions = true;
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
            pg::in_context(TopMemoryContext, [&] { keepers.push_back(Keeper::create(name.data())); });
    return !keepers.empty() || has_subscriptions;
}

void record_failure(const char *name, const ErrorData &error) {
    std::optional<State> state = pg::hold_extension() && pg::try_lock(pg::Lock::Live, lock_number(name), ExclusiveLock)
                                     ? find_state(name)
                                     : std::nullopt;
    if (!state || relay::is_same_text(state->error, error.message))
        return;
    ereport(WARNING, errcode(error.sqlerrcode), errmsg("live query \"%s\" cannot go on: %s", name, error.message));
    state->error = error.message;
    store_state(*state);
}

scheduler::Service::Round keep_all() {
    scheduler::Service::Round round;
    if (pg::try_transaction([&] { round.has_work = list_queries(); }))
        return {};
    keepers.keep_if([&](Keeper *keeper) {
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
            worker.summon();
        return true;
    });
    if (round.has_news)
        news_listener();
    return round;
}

} // namespace

} // namespace trickle::live

extern "C" PGDLLEXPORT void trickle_live_main(Datum database) {
    trickle::live::worker.serve(DatumGetObjectId(database), trickle::live::keep_all);
}
