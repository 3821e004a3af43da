// The task that keeps a database's live results up to date.
#include "live/worker/maintainer.hpp"
#include "live/worker/signals.hpp"
#include "live/subscribers/subscription.hpp"
#include "pg/catalog/catalog.hpp"
#include "pg/session/locks.hpp"
#include "pg/session/process.hpp"
#include "pg/values/json.hpp"

namespace trickle::live {

namespace {

constexpr core::Microseconds expiry_period = 400 * core::millisecond;

struct Maintainers {
    pg::Vector<Maintainer *> all;
    core::Microseconds expire_at = 0;
    bool has_subscriptions = true;
};

/// Returns whether there is any live query or subscription.
bool list_queries(Maintainers &own, MemoryContext lasting) {
    auto &[maintainers, expire_at, has_subscriptions] = own;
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
        if (std::ranges::find(maintainers, name, &Maintainer::name) == maintainers.end())
            pg::in_context(lasting, [&] { own.all.push_back(Maintainer::create(name.data())); });
    return !maintainers.empty() || has_subscriptions;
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
    auto &maintainers = run.state<Maintainers>();
    worker::Round round = worker::Round::idle();
    bool has_work = true;
    if (pg::try_transaction([&] { has_work = list_queries(maintainers, run.context); }))
        return round;
    maintainers.all.keep_if([&](Maintainer *maintainer) {
        if (!maintainer->is_due())
            return true;
        bool exists = false;
        ErrorData *error = pg::try_transaction([&] { exists = pg::hold_extension() && maintainer->take_turn(); });
        if (error && !pg::is_busy(error))
            pg::try_transaction([&] { record_failure(maintainer->name(), *error); });
        round.has_news |= maintainer->announce();
        if (error || !exists)
            return maintainer->destroy(), false;
        if (maintainer->has_work_left())
            requerier.summon();
        return true;
    });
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
