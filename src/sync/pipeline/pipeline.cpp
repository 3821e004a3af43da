#include "sync/pipeline/pipeline.hpp"

#include "pg/fence.hpp"
#include "pg/session/locks.hpp"
#include "pg/session/process.hpp"
#include "pg/session/roles.hpp"
#include "relay/groups/cursor.hpp"
#include "sync/definition/lifecycle.hpp"
#include "sync/mapping/mapper.hpp"
#include "sync/definition/evolution.hpp"
#include "relay/streams/lifecycle.hpp"
#include "relay/delivery/delivery.hpp"

namespace trickle::sync {

namespace {

using Obstacle = Batch::Obstacle;

const char *mapping_has_changed(const char *table) {
    return psprintf("the mapping of table %s has changed", table);
}

class Pump {
  public:
    Pump(Session &session, int64 last) : session_(session), last_(last) {}

    Pumped run(core::Microseconds deadline);

  private:
    Batch collect(relay::Place after, MemoryContext context) const;
    bool leave_to_rebuild(const Batch &batch, std::span<const Rejection> rejections) const;
    void note_sending(const Batch &batch) const;
    Batch next_batch(relay::Place after);
    void look_ahead(relay::Place after);
    void store_poisons(const Batch &batch) const;
    Pumped stop_at(const Batch &batch);
    void store_findings(const Batch &batch);
    pg::Vector<Rejection> write(const Batch &batch);
    void note_refusals(const Batch &batch, std::span<const Rejection> rejections);
    void acknowledge(const Batch &batch);

    Session &session_;
    int64 last_;
    MemoryContext batch_context_ = pg::make_context("trickle batch");
    MemoryContext ahead_context_ = pg::make_context("trickle batch");
    MemoryContext refusal_context_ = pg::make_context("trickle refusals");
    /// The batch that was collected while the destination was busy.
    std::optional<Batch> ahead_;
    pg::Vector<Refusal> refusals_;
};

Batch Pump::collect(relay::Place after, MemoryContext context) const {
    Generation generation = session_.load();
    int64 &head = generation.standing.progress.head;
    head = std::min(head, last_);
    // A batch that may have arrived is sent again as it was, so that the destination can know it.
    bool is_retry = generation.sent_through < head &&
                    std::max(after, relay::cursor_of(generation.standing)) < relay::Place{generation.sent_through};
    head = is_retry ? generation.sent_through : head;
    Batch batch = pg::in_context(context, [&] { return collect_batch(generation, after, refusals_.span()); });
    batch.is_full |= is_retry;
    return batch;
}

void Pump::note_sending(const Batch &batch) const {
    pg::in_transaction([&] {
        Generation generation = session_.lock();
        if (std::exchange(generation.sent_through, batch.end.position) == batch.end.position)
            return;
        generation.store();
        // That makes the checkpoint durable too, so after a crash no other batch comes again.
        ForceSyncCommit();
    });
}

/// For tables with records that cannot be written. While others stand still or are being backfilled, a foreign key to
/// one of those may be the cause, so a rebuild takes them together. Returns whether it does.
bool Pump::leave_to_rebuild(const Batch &batch, std::span<const Rejection> rejections) const {
    bool leaves = false;
    pg::in_transaction([&] {
        pg::Vector<Oid> tables;
        for (const Rejection &rejection : rejections)
            tables.intern(session_.link->table_of(batch.records[static_cast<int>(rejection.record)].target));
        Generation generation = session_.lock();
        if ((leaves = !generation.stale_tables.empty()))
            return await_rebuild(generation, "its destination has refused rows while other tables stood still",
                                 tables.span());
        pg::Vector<Oid> unfilled = generation.unfilled_tables();
        pg::Vector<Poison> poisons = unfilled.empty() ? pg::Vector<Poison>() : relay::poisons_of(generation.id());
        auto is_early = [&](const Rejection &rejection) {
            const TrickleRecord &record = batch.records[static_cast<int>(rejection.record)];
            // A row that is in quarantine was refused before there was a backfill.
            return unfilled.contains(rejection.referenced) &&
                   std::ranges::count(poisons, row_hash(session_.link->table_of(record.target), record.id),
                                      &Poison::row_hash) == 0;
        };
        if ((leaves = std::ranges::any_of(rejections, is_early))) {
            tables.append(unfilled);
            await_rebuild(generation, "a foreign key has refused rows before their backfill was complete",
                          tables.span());
        }
    });
    return leaves;
}

Batch Pump::next_batch(relay::Place after) {
    std::swap(batch_context_, ahead_context_);
    MemoryContextReset(ahead_context_);
    if (std::optional<Batch> ready = std::exchange(ahead_, {}))
        return *ready;
    MemoryContextReset(batch_context_);
    Batch batch;
    pg::in_transaction([&] {
        pg::wait_point("sync_collecting");
        batch = collect(after, batch_context_);
    });
    return batch;
}

/// What goes wrong here does so again in its turn, and must not cost the batch that is on its way.
void Pump::look_ahead(relay::Place after) {
    pg::in_transaction([&] { pg::peek([&] { ahead_ = collect(after, ahead_context_); }); });
}

void Pump::store_poisons(const Batch &batch) const {
    for (const auto &[poison, row] : batch.poisons) {
        store_poison(session_.id, poison);
        store_poison_row(session_.id, poison.place, row);
    }
    for (RecordPlace place : batch.superseded)
        if (std::optional<Poison> old = find_poison(session_.id, place))
            store_poison(session_.id, old->in(Poison::State::Superseded));
}

Pumped Pump::stop_at(const Batch &batch) {
    Evolved evolved = Evolved::No;
    if (batch.obstacle != Obstacle::Poison)
        pg::in_transaction([&] {
            relay::hold_stream(session_.load().group().stream);
            Generation generation = session_.lock();
            evolved = evolve(generation, batch.obstacle_position, false);
        });
    if (evolved == Evolved::Yes)
        return Pumped::Stopped;
    if (batch.obstacle == Obstacle::RowsChanged)
        return Pumped::RowsChanged;
    // The relay wakes it.
    if (evolved == Evolved::NotYet)
        return Pumped::CaughtUp;
    pg::in_transaction([&] {
        Generation generation = session_.lock();
        if (batch.obstacle == Obstacle::MappingChanged)
            return meet_new_mapping(generation, mapping_has_changed(batch.obstacle_table), batch.obstacle_position,
                                    evolved == Evolved::OnlyByRebuild);
        const auto &[poison, row] = batch.poisons.back();
        // The rebuild has that table, and cannot be swapped in unless the others go on.
        if (std::optional<Generation> staged = Generation::find(generation.definition.name, true);
            staged && staged->id() != generation.id() && !staged->left_out().empty() &&
            !staged->left_out().contains(poison.table))
            return await_rebuild(generation, psprintf("change %s is poison", row.change_id), {&poison.table, 1});
        store_poisons(batch);
        relay::Group &group = generation.group();
        group.poison_change = row.change_id;
        group.poison_position = poison.place.position;
        group.error = row.error;
        group.error_code = row.error_code;
        generation.failure_count = 0;
        generation.store();
        ereport(WARNING, errcode(pg::poison_record),
                errmsg("%s is paused at change %s: %s", group.description(), row.change_id, row.error));
    });
    return Pumped::Stopped;
}

void Pump::store_findings(const Batch &batch) {
    pg::in_transaction([&] {
        Generation generation = session_.lock();
        store_poisons(batch);
        if (batch.counts)
            store_counts(generation, batch.counts->span(), batch.end.position);
        if (!batch.poisons.empty())
            ereport(WARNING, errcode(pg::poison_record),
                    errmsg("%s has quarantined %d records, the first for this: %s", generation.group().description(),
                           batch.poisons.size(), batch.poisons[0].row.error));
        // Once the destination is past them, they never come again.
        ForceSyncCommit();
    });
}

pg::Vector<Rejection> Pump::write(const Batch &batch) {
    if (session_.link->keeps_checkpoint())
        note_sending(batch);
    // A rebuild that has yet to commit may have put its snapshot within this batch, which the log would then be past.
    else if (!session_.link->endpoint().can(TRICKLE_IDEMPOTENT_UPSERTS))
        pg::in_transaction([&] { session_.lock(); });
    std::optional<Bookmark> end;
    if (batch.ends_transaction()) {
        end = session_.bookmark;
        end->position = batch.end.position;
        end->mark = batch.mark;
    }
    return pg::in_context(batch_context_, [&] {
        return session_.write(batch.records.span(), end, false, [&] {
            if (batch.is_full && batch.bytes < 2 * Batch::max_bytes)
                look_ahead(batch.end);
        });
    });
}

/// The same batch then comes without those records.
void Pump::note_refusals(const Batch &batch, std::span<const Rejection> rejections) {
    for (const Rejection &rejection : rejections) {
        const TrickleRecord &record = batch.records[static_cast<int>(rejection.record)];
        if (record.operation >= TRICKLE_TRUNCATE)
            ereport(ERROR, errcode(pg::destination_failed),
                    errmsg("server \"%s\": %s", session_.link->endpoint().name, rejection.message));
        pg::in_context(refusal_context_, [&] { refusals_.push_back({place_of(record), pstrdup(rejection.message)}); });
    }
    std::ranges::sort(refusals_, {}, &Refusal::place);
    ahead_.reset();
}

void Pump::acknowledge(const Batch &batch) {
    pg::in_transaction([&] {
        pg::wait_point("sync_written");
        Generation generation = session_.lock();
        relay::acknowledge(generation.standing, batch.end.position);
        if (generation.written_version != session_.bookmark.version)
            generation.written_at = GetCurrentTimestamp();
        generation.written_version = session_.bookmark.version;
        // Those rows could not be written again.
        if (batch.has_backfill)
            generation.earliest_version = generation.written_version;
        if (const char *warning = session_.link->take_warning()) {
            generation.warning = warning;
            generation.warned_at = GetCurrentTimestamp();
        }
        generation.forget_failures();
        generation.store();
    });
}

Pumped Pump::run(core::Microseconds deadline) {
    for (relay::Place place = {};;) {
        Batch batch = next_batch(place);
        if (batch.obstacle != Obstacle::None)
            return stop_at(batch);
        if (batch.end <= batch.start)
            return Pumped::CaughtUp;
        if (!batch.poisons.empty() || !batch.superseded.empty() || batch.counts)
            store_findings(batch);
        bool has_news = !batch.records.empty() || batch.start.ordinal != relay::Place::whole;
        if (pg::Vector<Rejection> rejections = has_news ? write(batch) : pg::Vector<Rejection>(); !rejections.empty()) {
            if (leave_to_rebuild(batch, rejections.span()))
                return Pumped::Stopped;
            note_refusals(batch, rejections.span());
            continue;
        }
        place = batch.end;
        if (!refusals_.empty() &&
            relay::Place{refusals_.back().place.position, refusals_.back().place.ordinal} <= place) {
            refusals_ = {};
            MemoryContextReset(refusal_context_);
        }
        if (!batch.ends_transaction()) {
            pg::in_transaction([] { pg::wait_point("sync_written_in_part"); });
            continue;
        }
        acknowledge(batch);
        if (!batch.is_full || pg::now() >= deadline)
            return batch.is_full ? Pumped::More : Pumped::CaughtUp;
    }
}

} // namespace

Pumped pump(Session &session, core::Microseconds deadline, int64 last) {
    MemoryContext context = pg::make_context("trickle pump");
    Pumped result = pg::in_context(context, [&] { return Pump(session, last).run(deadline); });
    MemoryContextDelete(context);
    return result;
}

Pumped check_mapping(Session &session) {
    Pumped result = Pumped::CaughtUp;
    pg::in_transaction([&] {
        Generation generation = session.load();
        const relay::Standing &standing = generation.standing;
        relay::Shape shape =
            standing.selection.applied_to(relay::schema_version_at(standing.group.stream, standing.position()).shape);
        Mapper::Entry worst{InvalidOid, Mapper::News::Nothing};
        pg::peek([&] {
            // Otherwise a marker is on its way, and the changes before that come first.
            if (!relay::is_same_shape(shape, generation.present_shape()))
                return;
            pg::run_as(generation.owner(), [&] {
                Mapper mapper(generation);
                for (const relay::Table &table : shape.tables)
                    if (!mapper.is_left_out(table.root))
                        worst = std::ranges::max(worst, mapper.of(table, 1), {}, &Mapper::Entry::news);
            });
        });
        result = worst.news == Mapper::News::RowsChanged ? Pumped::RowsChanged : result;
        if (worst.news == Mapper::News::MappingChanged) {
            meet_new_mapping(generation = session.lock(), mapping_has_changed(shape.find(worst.table)->name), 0);
            result = Pumped::Stopped;
        }
    });
    return result;
}

} // namespace trickle::sync
