// Writing quarantined records again.
#include "sync/pipeline.hpp"

#include "pg/fence.hpp"
#include "pg/process.hpp"
#include "pg/roles.hpp"
#include "sync/mapper.hpp"

namespace trickle::sync {

namespace {

/// Under the mapping as it is now. Empty if that makes nothing of it.
std::optional<TrickleRecord> map_again(const Generation &generation, const Poison &poison) {
    PoisonRow stored = get_poison_row(generation.id(), poison.place);
    relay::Shape shape = relay::era_at(generation.group().stream, generation.standing.position()).shape;
    const relay::Table *table = shape.find(poison.table);
    Mapper mapper(generation);
    Mapper::Entry entry = table ? mapper.of(*table, 1) : Mapper::Entry{};
    if (entry.mapping == nullptr)
        ereport(ERROR, errcode(pg::mapping_changed), errmsg("the mapping of its table has changed"));
    TextStore store;
    TrickleRecord record{.position = poison.place.position,
                         .ordinal = poison.place.ordinal,
                         .part = poison.place.part,
                         .operation = stored.operation,
                         .target = entry.target,
                         .flags = TRICKLE_RECORD_ENDS_TRANSACTION,
                         .change_id = store.keep(stored.change_id)};
    bool is_wanted = entry.mapping->map(record, cells_of(stored, *table), store);
    return is_wanted ? std::optional(record) : std::nullopt;
}

void replay(Session &session, RecordPlace place) {
    MemoryContext context = CurrentMemoryContext;
    std::optional<TrickleRecord> record;
    const char *failure = nullptr;
    pg::in_transaction([&] {
        Generation generation = session.load();
        Poison poison = find_poison(session.id, place).value_or(Poison{place});
        ErrorData *error = pg::in_context(context, [&] {
            return pg::attempt_on_data([&] {
                pg::run_as(generation.owner(), [&] {
                    pg::with_timeout(generation.settings().timeout, [&] { record = map_again(generation, poison); });
                });
            });
        });
        failure = error ? error->message : nullptr;
    });
    if (record && !failure)
        for (const Rejection &rejection : session.write({&*record, 1}, session.bookmark, true, [] {}))
            failure = rejection.message;

    pg::in_transaction([&] {
        Generation generation = session.lock();
        end_replay(session.id, place, failure);
        if (failure)
            return;
        // The stream does not have this write, so a destination that goes back to before it needs a snapshot.
        generation.written_version = generation.earliest_version = session.bookmark.version;
        generation.store();
    });
}

} // namespace

void replay_due(Session &session) {
    MemoryContext context = CurrentMemoryContext, scratch = pg::make_context("trickle replay");
    pg::Vector<Poison> due;
    pg::in_transaction([&] {
        Generation generation = session.load();
        due = pg::in_context(context, [&] { return relay::poisons_of(session.id); });
        // The rest of its transaction comes first.
        due.keep_if([&](const Poison &poison) {
            return poison.state == Poison::State::Due && generation.has_passed(poison.place.position);
        });
    });
    for (const Poison &poison : due) {
        pg::in_context(scratch, [&] { replay(session, poison.place); });
        MemoryContextReset(scratch);
    }
}

} // namespace trickle::sync
