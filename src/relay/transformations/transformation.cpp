#include "relay/transformations/transformation.hpp"

#include "core/hash.hpp"
#include "pg/fence.hpp"
#include "pg/session/locks.hpp"
#include "pg/session/process.hpp"
#include "pg/values/json.hpp"
#include "relay/groups/cursor.hpp"
#include "relay/transformations/group_code.hpp"
#include "relay/transformations/handler_batch.hpp"
#include "relay/groups/quarantine.hpp"
#include "relay/log/worker.hpp"

#include <numeric>

namespace trickle::relay {

namespace {

int max_rows_of(const Group &group) {
    return group.options.integer("max_rows", 1000);
}

int timeout_of(const Group &group) {
    return group.options.milliseconds("timeout", 60'000);
}

bool quarantines(const Group &group) {
    constexpr const char *choices[] = {"pause", "quarantine"};
    return group.options.keyword("on_error", choices) == 1;
}

/// Calls `visit(batch)` for the next batch, and for the others of a transaction that is too large for one. Returns the
/// last position of which there was a change, or 0.
template <class Visit>
int64 each_part(const Standing &standing, int max_rows, Visit visit) {
    MemoryContext context = pg::make_context("trickle handler");
    int64 position = 0;
    for (Place place = {}; position == 0 || place.ordinal != Place::whole; MemoryContextReset(context)) {
        HandlerBatch batch =
            pg::in_context(context, [&] { return collect_batch(standing, place, position == 0 ? max_rows : 1); });
        if (batch.changes.empty())
            break;
        place = batch.end;
        position = place.position;
        pg::in_context(context, [&] { visit(batch); });
    }
    MemoryContextDelete(context);
    return position;
}

void quarantine_poison(Standing &standing) {
    const Group &group = standing.group;
    RecordPlace place{group.poison_position, 0, 0};
    int64 position = each_part(standing, 1, [&](const HandlerBatch &batch) {
        store_poison(group.id,
                     {place, Poison::State::Quarantined, InvalidOid, 0, core::hash_bytes(group.poison_change)});
        store_poison_row(group.id, place, {group.poison_change, 0, group.error, batch.array()});
        place.part++;
    });
    if (position != 0)
        acknowledge(standing, position);
    clear_poison(standing.group);
}

class Handler {
  public:
    explicit Handler(Standing &standing)
        : standing_(standing), function_(find_group_function(standing.group, standing.group.handler)) {}

    enum class Result { Applied, Nothing, Failed };

    /// If it fails, it has no effect, and with `max_rows` 1 the group says why.
    Result apply(int max_rows);
    void replay(RecordPlace of);

  private:
    void call(Datum changes) const;
    const char *name_poison(const HandlerBatch &batch) const;

    Standing &standing_;
    Oid function_;
};

/// Nobody but a superuser can cancel this process, and a handler that never returns would stop all the others.
void Handler::call(Datum changes) const {
    pg::with_timeout(timeout_of(standing_.group), [&] { call_group_function(standing_.group, function_, changes); });
}

/// The last change of the shortest beginning of the batch that fails.
const char *Handler::name_poison(const HandlerBatch &batch) const {
    int passes = 0, fails = batch.changes.size();
    MemoryContext scratch = pg::make_context("trickle handler");
    for (; fails - passes > 1; MemoryContextReset(scratch)) {
        int count = std::midpoint(passes, fails);
        (pg::in_context(scratch, [&] { return pg::peek([&] { call(batch.array(count)); }); }) ? fails : passes) = count;
    }
    return batch.change_id(fails - 1);
}

Handler::Result Handler::apply(int max_rows) {
    Group &group = standing_.group;
    MemoryContext context = CurrentMemoryContext;
    int64 position = 0;
    bool is_handlers_fault = false;
    ErrorData *error = pg::attempt([&] {
        position = each_part(standing_, max_rows, [&](const HandlerBatch &batch) {
            ErrorData *failure = pg::attempt([&] { call(batch.array()); });
            is_handlers_fault = failure && !pg::may_pass(*failure);
            if (is_handlers_fault && max_rows == 1) {
                group.poison_change = MemoryContextStrdup(context, name_poison(batch));
                group.poison_position = batch.end.position;
                group.error = MemoryContextStrdup(context, failure->message);
            }
            if (failure)
                ReThrowError(failure);
        });
    });
    if (error && !is_handlers_fault)
        ReThrowError(error);
    if (error || position == 0)
        return error ? Result::Failed : Result::Nothing;
    pg::wait_point("transformation_applied");
    note_own_writes(group);
    acknowledge(standing_, position);
    return Result::Applied;
}

/// All the parts of that transaction.
void Handler::replay(RecordPlace of) {
    const Group &group = standing_.group;
    pg::Vector<RecordPlace> parts;
    for (of.part = 0; find_poison(group.id, of); of.part++)
        parts.push_back(of);
    ErrorData *error = pg::attempt_on_data([&] {
        for (RecordPlace part : parts)
            call(get_poison_row(group.id, part).changes);
    });
    note_own_writes(group);
    for (RecordPlace part : parts)
        end_replay(group.id, part, error ? error->message : nullptr);
}

} // namespace

void check_transformation(const Group &group) {
    find_group_function(group, group.handler);
    max_rows_of(group);
    timeout_of(group);
    quarantines(group);
}

bool advance_transformation(Standing &standing) {
    using Result = Handler::Result;
    Group &group = standing.group;
    if (std::optional<Poison> due = first_poison_in(group.id, Poison::State::Due))
        return Handler(standing).replay(due->place), true;
    std::optional<Stop> stop = known_stop(standing);
    if (group.poison_change || (stop && stop->limit() <= standing.position()) ||
        cursor_of(standing).passed() == standing.progress.head)
        return false;

    Handler handler(standing);
    Result result = handler.apply(max_rows_of(group));
    if (result != Result::Failed)
        return result == Result::Applied;
    // The transactions before the one at fault take effect. A handler may also fail only on batches of several.
    for (int left = max_rows_of(group); left > 0 && !group.poison_change && result != Result::Nothing; left--)
        result = handler.apply(1);
    if (group.poison_change == nullptr)
        return true;
    ereport(WARNING, errcode(pg::group_paused),
            errmsg("the handler of %s failed on change %s: %s", group.description(), group.poison_change, group.error));
    store_group(group);
    if (quarantines(group))
        quarantine_poison(standing);
    return true;
}

bool resolve_poison(Standing &standing, const char *change_id, Remedy remedy) {
    Group &group = standing.group;
    pg::Vector<Poison> parts = remedy == Remedy::Replay ? poisons_named(group.id, change_id) : pg::Vector<Poison>();
    if (remedy == Remedy::Replay ? parts.empty() : !pg::is_same_text(group.poison_change, change_id))
        return false;
    standing.require_sound();
    for (const Poison &part : parts)
        store_poison(group.id, part.in(Poison::State::Due));
    if (remedy == Remedy::Retry)
        clear_poison(group);
    if (remedy == Remedy::Quarantine)
        quarantine_poison(standing);
    summon_relay_at_commit(true);
    return true;
}

void clear_poison(Group &group) {
    group.poison_change = group.error = nullptr;
    store_group(group);
}

// The task that runs transformations.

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
        return worker::Round::idle();
    bool has_work = !pending.empty();
    for (core::Microseconds end = pg::now() + longest_round; !pending.empty() && pg::now() < end;)
        pending.keep_if(run);
    return !has_work ? worker::Round{} : pending.empty() ? worker::Round::idle() : worker::Round::after(0);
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
