// The task that runs transformations.
#include "relay/worker.hpp"

#include "pg/locks.hpp"
#include "pg/process.hpp"
#include "pg/text.hpp"
#include "relay/transformation.hpp"

namespace trickle::relay {

namespace {

/// Before it looks for new transformations.
constexpr core::Microseconds longest_round = 200 * core::millisecond;

/// Empty if it is busy, paused or gone, or has to be reset.
std::optional<Standing> take(feed::ConsumerId id) {
    if (!pg::hold_extension() || !pg::try_lock(pg::Lock::Group, id, ExclusiveLock))
        return std::nullopt;
    AcceptInvalidationMessages();
    std::optional<Standing> standing = Standing::find(id);
    bool can_run =
        standing && standing->group.handler && !standing->group.is_paused && !standing->mismatch() && !standing->loss();
    return can_run ? standing : std::nullopt;
}

/// For a failure that is no change's fault, and so is tried again. Null once it has passed.
void record_error(Group &group, const char *error) {
    if (group.poison_change || pg::is_same_text(group.error, error))
        return;
    group.error = error;
    store_group(group);
}

/// Returns whether there may be more to do.
bool run(feed::ConsumerId id) {
    bool has_more = false;
    ErrorData *error = pg::try_transaction([&] {
        if (std::optional<Standing> standing = take(id)) {
            has_more = advance_transformation(*standing);
            record_error(standing->group, nullptr);
        }
    });
    if (error)
        pg::try_transaction([&] {
            if (std::optional<Standing> standing = take(id))
                record_error(standing->group, error->message);
        });
    return has_more && !error;
}

worker::Round run_transformations(const worker::Run &) {
    MemoryContext context = CurrentMemoryContext;
    pg::Vector<feed::ConsumerId> pending;
    if (pg::try_transaction([&] {
            for (const Group &group : pg::hold_extension() ? all_groups() : pg::Vector<Group>())
                if (group.handler)
                    pg::in_context(context, [&] { pending.push_back(group.id); });
        }))
        return worker::Round::after(worker::idle_period);
    bool has_work = !pending.empty();
    for (core::Microseconds end = pg::now() + longest_round; !pending.empty() && pg::now() < end;)
        pending.keep_if(run);
    return has_work ? worker::Round::after(pending.empty() ? worker::idle_period : 0) : worker::Round{};
}

void survey_transformations() {
    if (pg::hold_extension() && std::ranges::any_of(all_groups(), &Group::handler))
        worker::Task(transforming).summon();
}

} // namespace

const worker::Kind transforming = {.name = "transformer",
                                   .run = run_transformations,
                                   .affinity = core::Affinity::Weak,
                                   .survey = survey_transformations,
                                   .follows = &relaying};

} // namespace trickle::relay
