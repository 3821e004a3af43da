// The task that runs a database's transformations in turn. It summons another for each partition that has work.
#include "pg/session/locks.hpp"
#include "pg/session/process.hpp"
#include "relay/delivery/delivery.hpp"
#include "relay/log/worker.hpp"
#include "relay/transformations/transformation.hpp"

namespace trickle::relay {

namespace {

/// Before it looks for new transformations.
constexpr core::Microseconds longest_round = 200 * core::millisecond;

/// Of a transformation's number, or of a seat's key. Empty if it is busy, paused or gone, or has to be reset.
std::optional<Standing> take(Oid key) {
    auto [id, seat] = seat_of(key);
    if (!pg::hold_extension() || !pg::try_lock(pg::Lock::Group, id, seat ? ShareLock : ExclusiveLock) ||
        (seat && !pg::try_lock(pg::Lock::Seat, key, ExclusiveLock)))
        return std::nullopt;
    AcceptInvalidationMessages();
    std::optional<Standing> standing = Standing::find(id);
    if (!standing || !standing->group.handler || standing->group.is_paused || standing->mismatch() ||
        standing->loss() || (seat ? *seat >= standing->partitions.size() : !standing->partitions.empty()))
        return std::nullopt;
    return standing->at_seat(seat.value_or(0));
}

/// For a failure that is no change's fault, and so is tried again. Null once it has passed.
void record_error(Standing &standing, const ErrorData *failure) {
    Group &group = standing.group;
    const char *own = standing.seat ? psprintf("partition %d: ", *standing.seat) : "";
    bool is_anothers = group.error && !std::string_view(group.error).starts_with(own);
    const char *error = failure ? psprintf("%s%s", own, failure->message) : nullptr;
    if (group.poison_change || is_anothers || pg::is_same_text(group.error, error) ||
        !pg::try_lock(pg::Lock::Group, group.id, ExclusiveLock))
        return;
    group.error = error;
    group.error_code = failure ? pstrdup(unpack_sql_state(failure->sqlerrcode)) : nullptr;
    store_group(group);
}

/// Returns whether there may be more to do.
bool run(Oid key) {
    bool has_more = false;
    ErrorData *error = pg::try_transaction([&] {
        if (std::optional<Standing> standing = take(key)) {
            has_more = advance_transformation(*standing);
            record_error(*standing, nullptr);
        }
    });
    if (error)
        pg::try_transaction([&] {
            if (std::optional<Standing> standing = take(key))
                record_error(*standing, error);
        });
    return has_more && !error;
}

void summon_partitions(feed::ConsumerId id) {
    std::optional<Standing> standing = Standing::find(id);
    if (!standing || standing->group.is_paused)
        return;
    bool has_replays = first_poison_in(id, Poison::State::Due).has_value();
    for (const Partition &partition : standing->partitions)
        if (has_replays || cursor_of(standing->at_seat(partition.seat)).passed() < standing->progress.head)
            worker::Task(transforming, seat_key(id, partition.seat)).summon();
}

worker::Round run_transformations(const worker::Run &task) {
    MemoryContext context = CurrentMemoryContext;
    pg::Vector<Oid> pending;
    bool is_needed = false;
    auto look = [&] {
        for (const Group &group : pg::hold_extension() ? all_groups() : pg::Vector<Group>()) {
            is_needed |= group.handler != nullptr;
            if (group.handler && group.options.has("partitions"))
                summon_partitions(group.id);
            else if (group.handler)
                pg::in_context(context, [&] { pending.push_back(group.id); });
        }
    };
    if (OidIsValid(task.number))
        pending.push_back(task.number);
    else if (pg::try_transaction(look))
        return worker::Round::idle();
    for (core::Microseconds end = pg::now() + longest_round; !pending.empty() && pg::now() < end;)
        pending.keep_if(run);
    return !pending.empty() ? worker::Round::after(0) : is_needed ? worker::Round::idle() : worker::Round{};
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
