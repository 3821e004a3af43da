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

/// In a partition it is kept in the quarantine even while it pauses, since the others share the group's row.
void set_poison_aside(Standing &standing, Poison::State state) {
    const Group &group = standing.group;
    RecordPlace place{group.poison_position, standing.seat.value_or(0), 0};
    int64 position = each_part(standing, 1, [&](const HandlerBatch &batch) {
        store_poison(group.id, {place, state, InvalidOid, 0, core::hash_bytes(group.poison_change)});
        store_poison_row(group.id, place, {group.poison_change, 0, group.error, batch.array(), {}, group.error_code});
        place.part++;
    });
    if (position != 0 && state == Poison::State::Quarantined)
        acknowledge(standing, position);
    if (!standing.seat)
        clear_poison(standing.group);
}

/// Of its own partition, if it has one.
std::optional<Poison> first_own_poison(const Standing &standing, Poison::State state) {
    if (!standing.seat)
        return first_poison_in(standing.group.id, state);
    for (const Poison &poison : poisons_in(standing.group.id, state))
        if (poison.place.ordinal % standing.partitions.size() == *standing.seat)
            return poison;
    return std::nullopt;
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
                pg::in_context(context, [&] { group.set_error(*failure); });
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
    if (std::optional<Poison> due = first_own_poison(standing, Poison::State::Due))
        return Handler(standing).replay(due->place), true;
    std::optional<Stop> stop = known_stop(standing);
    if (group.poison_change || first_own_poison(standing, Poison::State::Pausing) ||
        (stop && stop->limit() <= standing.position()) || cursor_of(standing).passed() == standing.progress.head)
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
    if (!standing.seat)
        store_group(group);
    if (quarantines(group) || standing.seat)
        set_poison_aside(standing, quarantines(group) ? Poison::State::Quarantined : Poison::State::Pausing);
    return true;
}

bool resolve_poison(Standing &standing, const char *change_id, Remedy remedy) {
    Group &group = standing.group;
    pg::Vector<Poison> parts = poisons_named(group.id, change_id);
    parts.keep_if([&](const Poison &part) { return (part.state == Poison::State::Pausing) == is_for_pause(remedy); });
    bool has_paused_all = is_for_pause(remedy) && pg::is_same_text(group.poison_change, change_id);
    if (parts.empty() && !has_paused_all)
        return false;
    if (remedy != Remedy::Drop)
        standing.require_sound();
    for (const Poison &part : parts) {
        if (remedy == Remedy::Retry || remedy == Remedy::Drop)
            remove_poison(group.id, part.place);
        else
            store_poison(group.id, part.in(remedy == Remedy::Replay ? Poison::State::Due : Poison::State::Quarantined));
        if (Standing share = standing.at_seat(static_cast<int>(part.place.ordinal)); remedy == Remedy::Quarantine)
            acknowledge(share, part.place.position);
    }
    if (has_paused_all)
        remedy == Remedy::Retry ? clear_poison(group) : set_poison_aside(standing, Poison::State::Quarantined);
    summon_relay_at_commit(true);
    return true;
}

void clear_poison(Group &group) {
    group.poison_change = group.error = nullptr;
    store_group(group);
    if (group.handler)
        remove_pausing_poisons(group.id);
}

} // namespace trickle::relay
