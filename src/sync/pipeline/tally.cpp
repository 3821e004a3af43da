#include "sync/pipeline/tally.hpp"

#include "pg/fence.hpp"
#include "relay/control.hpp"
#include "worker/task.hpp"

extern "C" {
#include "common/pg_prng.h"
}

namespace trickle::sync {

namespace {

const relay::ControlTable<Tally> tallies("tally", [](Tally &row, pg::Columns &column) {
    column("group_id", row.group);
    column("id", row.id);
    column("relation", row.table);
    column("since", row.since);
    column("through", row.through);
    column("until", row.until);
    column("is_void", row.is_void);
});

const relay::ControlTable<RowCount> row_counts("tally_count", [](RowCount &row, pg::Columns &column) {
    column("tally_id", row.tally);
    column("row_hash", row.hash);
    column("stream_position", row.place.position);
    column("ordinal", row.place.ordinal);
    column("held", row.held);
    column("early", row.early);
});

/// There may be a count for each row of a table, and no sync is to wait while they go.
worker::Round sweep_tallies(const worker::Run &) {
    ErrorData *error = pg::try_transaction([] {
        for (const Tally &tally : pg::hold_extension() ? tallies.select({}) : pg::Vector<Tally>())
            if (tally.is_over()) {
                row_counts.remove({tally.id});
                tallies.remove({tally.group, tally.id});
            }
    });
    return error ? worker::Round::after(worker::idle_period) : worker::Round{};
}

extern const worker::Kind sweeping;

void survey_tallies() {
    if (pg::hold_extension() && std::ranges::count(tallies.select({}), true, &Tally::is_over) > 0)
        worker::Task(sweeping, 0).summon();
}

const worker::Kind sweeping = {.name = "tally", .run = sweep_tallies, .survey = survey_tallies};

/// Those with pieces, or with changes before a new snapshot, that have yet to be written.
pg::Vector<Tally> open_tallies(const Generation &generation) {
    pg::Vector<Tally> open = tallies.select({generation.id()});
    pg::Vector<Oid> unfilled = open.empty() ? pg::Vector<Oid>() : generation.unfilled_tables();
    open.keep_if([&](const Tally &tally) {
        return tally.until == PG_INT64_MAX ? unfilled.contains(tally.table)
                                           : generation.standing.position() < tally.until;
    });
    return open;
}

void end_tally(Tally tally) {
    if (std::exchange(tally.until, 0) != 0) {
        tallies.put(tally);
        worker::Task(sweeping, 0).summon_at_commit();
    }
}

} // namespace

void begin_tally(const Generation &generation, Oid table) {
    int64 since = generation.standing.checkpoint.later_snapshot_position;
    tallies.insert({generation.id(), pg_prng_int64p(&pg_global_prng_state), table, since, since});
}

void bound_tallies(const Generation &generation, Oid table, int64 replaced) {
    for (Tally &tally : tallies.select({generation.id()}))
        if (tally.table == table && !tally.is_over() && tally.until >= replaced) {
            tally.until = generation.standing.checkpoint.later_snapshot_position;
            tally.is_void |= tally.since == replaced;
            tallies.put(tally);
        }
}

void end_tallies(feed::ConsumerId group) {
    std::ranges::for_each(tallies.select({group}), end_tally);
}

pg::Vector<Oid> settle_tallies(const Generation &generation) {
    pg::Vector<Tally> open = open_tallies(generation);
    for (const Tally &tally : tallies.select({generation.id()}))
        if (std::ranges::count(open, tally.id, &Tally::id) == 0)
            end_tally(tally);
    pg::Vector<Oid> tables;
    for (const Tally &tally : open)
        tables.push_back(tally.table);
    return tables;
}

void tidy_tallies(const Generation &generation) {
    if (std::ranges::count(tallies.select({generation.id()}), false, &Tally::is_over) > open_tallies(generation).size())
        settle_tallies(generation.locked());
}

void store_counts(const Generation &generation, std::span<const RowCount> counts, int64 through) {
    pg::Vector<Tally> open = open_tallies(generation);
    for (const RowCount &count : counts)
        if (std::ranges::count(open, count.tally, &Tally::id) > 0)
            row_counts.put(count);
    for (Tally &tally : open) {
        tally.through = std::max(tally.through, through);
        tallies.put(tally);
    }
}

bool lacks_counts(const Generation &generation, int64 position) {
    return position > generation.standing.position() &&
           std::ranges::any_of(open_tallies(generation), [&](const Tally &tally) { return tally.through < position; });
}

void install_tallies() {
    worker::add_kind(sweeping);
}

Counter::Counter(const Generation &generation, relay::Place start) : start_(start), tallies_(open_tallies(generation)) {
    HASHCTL shape = {.keysize = offsetof(RowCount, place), .entrysize = sizeof(RowCount), .hcxt = context_};
    if (has_tallies())
        latest_ = hash_create("trickle tally", 1024, &shape, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
}

const Tally *Counter::tally_of(Oid table, const relay::Change &change) {
    int64 position = change.number(relay::Change::position);
    const Tally *found = nullptr;
    // An earlier tally goes on counting through a void one, whose pieces are not its own.
    for (const Tally &tally : tallies_)
        if (tally.table == table && tally.since < position && position < tally.until &&
            (!found || tally.is_void == change.is_of_backfill))
            found = &tally;
    return found;
}

RowCount &Counter::count_of(const Tally &tally, uint64 hash) {
    RowCount none{tally.id, hash};
    bool is_known = false;
    auto &count = *static_cast<RowCount *>(hash_search(latest_, &none, HASH_ENTER, &is_known));
    if (is_known)
        return count;
    std::optional<RowCount> stored = start_.ordinal == relay::Place::whole
                                         ? std::nullopt
                                         : row_counts.at_most({tally.id, hash, start_.position, start_.ordinal});
    return count = (stored ? stored : row_counts.at_most({tally.id, hash, start_.passed()})).value_or(none);
}

void Counter::note(RowCount &count, const relay::Change &change) {
    count.place = {change.number(relay::Change::position), change.number(relay::Change::ordinal)};
    pg::in_context(context_, [&] { counts.push_back(count); });
}

bool Counter::take_stored(const Tally &tally, const relay::Change &change, uint64 hash, bool is_keyed) {
    RowCount &count = count_of(tally, hash);
    bool is_due = count.early == 0;
    if (!is_keyed) {
        is_due ? count.held++ : count.early--;
        note(count, change);
    }
    return is_due;
}

void Counter::take_key(const Tally &tally, const relay::Change &change, uint64 hash) {
    if (RowCount &count = count_of(tally, hash); std::exchange(count.early, 1) == 0)
        note(count, change);
}

void Counter::take_insert(const Tally &tally, const relay::Change &change, uint64 hash) {
    RowCount &count = count_of(tally, hash);
    count.held++;
    note(count, change);
}

bool Counter::take_delete(const Tally &tally, const relay::Change &change, uint64 hash) {
    RowCount &count = count_of(tally, hash);
    bool is_lacking = count.held == 0;
    is_lacking ? count.early++ : count.held--;
    note(count, change);
    return is_lacking;
}

void Counter::take_truncate(const Tally &tally, const relay::Change &change) {
    take_key(tally, change, 0);
}

} // namespace trickle::sync
