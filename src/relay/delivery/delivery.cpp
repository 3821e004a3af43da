#include "relay/delivery/delivery.hpp"

#include "pg/fence.hpp"
#include "pg/session/roles.hpp"
#include "relay/delivery/change_ids.hpp"
#include "relay/groups/checkpoint.hpp"
#include "relay/delivery/snapshot.hpp"
#include "relay/log/transaction_scan.hpp"
#include "relay/delivery/translator.hpp"
#include "relay/insertions/dead_letters.hpp"

namespace trickle::relay {

namespace {

class Delivery {
  public:
    Delivery(const Standing &standing, Place start, bool may_call, Sink sink)
        : standing_(standing), start_(start), judge_(standing, may_call), writer_(sink, start), form_(sink.form),
          router_(standing), letters_(standing.group) {}

    /// Returns false if something that it needs is not kept.
    bool run();
    Delivered result() const {
        return {writer_.place(), writer_.rows(), writer_.last_position(), writer_.is_full(), stop_, start_};
    }

  private:
    bool is_over() const { return writer_.is_full() || stop_ || is_held_; }
    bool must_wait_at(int64 position) const;
    bool accepts(const Translation &translation, const Change &change);
    bool pass_rows(const StoredSnapshot &snapshot, const Change &model, int64 after, int64 shift,
                   Datum (Delivery::*id_of)(const Change &, int64));
    Datum snapshot_row_id(const Change &change, int64 row);
    Datum piece_row_id(const Change &, int64 row) { return ids_.of(row); }
    bool pass_insertion(const Envelope &envelope, const core::TransactionHead &head, Change model, int64 after);
    bool pass_snapshot(int64 snapshot_id, int64 epoch, int64 position, int64 after);
    bool pass_log(int64 position);
    bool enter_version(int64 position);
    bool pass_position(const Envelope &envelope, int64 position, const core::Transaction &transaction);
    void pass_news(const Change &model, int64 after);
    bool pass_transaction(const Change &model, const core::Transaction &transaction, int64 after);
    bool wants_run(core::Xid xid, std::span<const core::RunPlace> places);

    const Standing &standing_;
    Place start_;
    Judge judge_;
    ChangeWriter writer_;
    Form form_;
    Router router_;
    DeadLetters letters_;
    ChangeIds ids_;
    TransactionScan scan_;
    std::optional<Stop> stop_;
    bool is_held_ = false;
    MemoryContext context_ = CurrentMemoryContext;
    MemoryContext version_context_ = pg::make_context("trickle schema version");
    Translator *translator_ = nullptr;
    int64 next_version_ = 0;
};

bool Delivery::accepts(const Translation &translation, const Change &change) {
    if (translation.is_wanted && letters_.has(change))
        return false;
    if (translation.is_undecided)
        stop_ = Stop{pg::decode_failed, change.number(Change::position),
                     MemoryContextStrdup(context_, translation.failure), false, true};
    else if (translation.failure)
        stop_ = pg::in_context(context_, [&] {
            return judge_.on_failure(change.number(Change::position), TextDatumGetCString(change.get(Change::id)),
                                     translation.failure, translation.lacks_rows);
        });
    return translation.is_wanted && !stop_;
}

/// A row's ordinal is its number and `shift`.
bool Delivery::pass_rows(const StoredSnapshot &snapshot, const Change &model, int64 after, int64 shift,
                         Datum (Delivery::*id_of)(const Change &, int64)) {
    Translator translator(standing_, snapshot.shape, form_, router_, true);
    router_.enter(model.number(Change::position));
    Datum op = CStringGetTextDatum("SNAPSHOT");
    MemoryContext batch_context = pg::make_context("trickle batch");
    for (int64 row = std::max<int64>(after - shift, 0) + 1; row <= snapshot.rows && !is_over();
         MemoryContextReset(batch_context)) {
        CHECK_FOR_INTERRUPTS();
        std::optional<SnapshotBatch> batch =
            pg::in_context(batch_context, [&] { return find_snapshot_batch(snapshot, row); });
        if (!batch)
            return false;
        for (; row - batch->first_row < batch->rows.size() && !is_over(); row++)
            if (!translator.is_for_others(batch->rows[static_cast<int>(row - batch->first_row)]))
                writer_.offer(model, row + shift, [&](Change &change) {
                    Translation translation =
                        translator.translate(batch->rows, static_cast<int>(row - batch->first_row), 0, 0, change);
                    change[Change::op] = op;
                    if (!translation.is_wanted || (form_ == Form::Cells && !model.is_of_backfill))
                        return translation.is_wanted;
                    change[Change::id] = (this->*id_of)(change, row);
                    return accepts(translation, change);
                });
    }
    return true;
}

Datum Delivery::snapshot_row_id(const Change &change, int64 row) {
    const char *key = change[Change::key] ? pg::json_text(change.get(Change::key)) : psprintf(INT64_FORMAT, row);
    return CStringGetTextDatum(psprintf(INT64_FORMAT ":%s:%s", change.number(Change::epoch),
                                        TextDatumGetCString(change.get(Change::relation)), key));
}

/// Where other columns come to decide a row's partition, its later changes must not overtake the earlier ones.
bool Delivery::must_wait_at(int64 position) const {
    if (!standing_.seat || standing_.passed_by_all >= position - 1)
        return false;
    const Selection &selection = standing_.selection;
    SchemaVersion version = schema_version_at(standing_.group.stream, position);
    Shape before = schema_version_at(standing_.group.stream, position - 1).shape;
    return version.position == position &&
           std::ranges::any_of(selection.applied_to(version.shape).tables, [&](const Table &table) {
               const Table *old = before.find(table.root);
               return old && !std::ranges::equal(selection.partition_columns(*old), selection.partition_columns(table),
                                                 {}, &Column::number, &Column::number);
           });
}

/// A piece of a backfill, a dead letter, or else the markers of a schema change.
bool Delivery::pass_insertion(const Envelope &envelope, const core::TransactionHead &head, Change model, int64 after) {
    int64 position = model.number(Change::position);
    if (std::optional<StoredSnapshot> piece = head.xid == 0 ? find_piece(standing_.group, position) : std::nullopt) {
        ids_.begin(envelope.epoch, head, "b");
        model.is_of_backfill = true;
        if (!pass_rows(*piece, model, after, 0, &Delivery::piece_row_id))
            return false;
    } else if (std::optional<Poison> letter = letters_.replayed_at(position)) {
        if (after == 0 && router_.wants(letter->row_hash))
            writer_.offer(model, 1, [&](Change &change) { return replay_letter(*letter, change), true; });
    } else if ((is_held_ = must_wait_at(position))) {
        return true;
    } else {
        ids_.begin(envelope.epoch, head, "s");
        return pass_news(model, after), true;
    }
    stop_ ? writer_.break_off() : writer_.end_transaction(position);
    return true;
}

bool Delivery::pass_snapshot(int64 snapshot_id, int64 epoch, int64 position, int64 after) {
    std::optional<StoredSnapshot> snapshot = find_snapshot(standing_.group.stream, snapshot_id);
    if (!snapshot)
        return false;
    Change model;
    model[Change::epoch] = Int64GetDatum(epoch);
    model[Change::position] = Int64GetDatum(position);
    model[Change::committed_at] = TimestampTzGetDatum(snapshot->taken_at);
    auto id = [&](const char *rest) { return CStringGetTextDatum(psprintf(INT64_FORMAT ":%s", epoch, rest)); };
    auto pass_marker = [&](int64 ordinal, const char *name) {
        if (after < ordinal && !is_over())
            writer_.offer(model, ordinal, [&](Change &change) {
                change[Change::id] = id(name);
                change[Change::op] = CStringGetTextDatum(name);
                return true;
            });
    };

    pass_marker(1, "SNAPSHOT_BEGIN");
    if (!pass_rows(*snapshot, model, after, 1, &Delivery::snapshot_row_id))
        return false;
    pass_marker(snapshot->rows + 2, "SNAPSHOT_END");
    stop_ ? writer_.break_off() : writer_.end_transaction(position);
    return true;
}

bool Delivery::enter_version(int64 position) {
    MemoryContextReset(version_context_);
    return pg::in_context(version_context_, [&] {
        SchemaVersion version = schema_version_at(standing_.group.stream, position);
        next_version_ =
            schema_version_after(standing_.group.stream, position).value_or(SchemaVersion{PG_INT64_MAX}).position;
        translator_ = pg::make<Translator>(standing_, version.shape, form_, router_, false);
        return version.position != 0;
    });
}

void Delivery::pass_news(const Change &model, int64 after) {
    int64 position = model.number(Change::position);
    pg::Vector<News> news = news_at(standing_, position);
    stop_ = pg::in_context(context_, [&] { return judge_.on_news(position, news.span()); });
    if (stop_ && stop_->limit() < position)
        return;
    for (int64 ordinal = after + 1; ordinal <= news.size() && !writer_.is_full(); ordinal++)
        writer_.offer(model, ordinal, [&](Change &change) {
            const News &each = news[static_cast<int>(ordinal - 1)];
            change[Change::id] = ids_.of(ordinal);
            change[Change::relation] = CStringGetTextDatum(each.relation);
            change[Change::op] = CStringGetTextDatum("SCHEMA");
            change[Change::new_row] = each.body.jsonb();
            return true;
        });
    writer_.end_transaction(position);
}

bool Delivery::wants_run(core::Xid xid, std::span<const core::RunPlace> places) {
    const std::optional<core::Frontier> &start = standing_.checkpoint.start_frontier;
    return !(start && start->covers(xid, places[0].run << feed::run_shift)) &&
           std::ranges::any_of(places, [&](const core::RunPlace &part) { return translator_->wants(part.source); });
}

bool Delivery::pass_transaction(const Change &model, const core::Transaction &transaction, int64 after) {
    core::Xid xid = transaction.head.xid;
    after = standing_.group.handler && is_own_write(standing_.group.id, xid) ? Place::whole : after;
    scan_.begin(transaction, after);
    const core::RunPlace *wanted_run = nullptr;
    for (Lane *lane; !is_over() && (lane = scan_.next()) != nullptr;) {
        if (lane->run().data() != wanted_run && !wants_run(xid, lane->run())) {
            scan_.skip_run(*lane);
            continue;
        }
        wanted_run = lane->run().data();
        if (!scan_.load(*lane))
            break;
        if (!translator_->is_for_others(lane->entries()[lane->entry_index()]))
            writer_.offer(model, scan_.ordinal(), [&](Change &change) {
                change[Change::id] = ids_.of(scan_.ordinal());
                return accepts(
                    translator_->translate(lane->entries(), lane->entry_index(), xid, wanted_run->run, change), change);
            });
        lane->go_to(lane->index() + 1);
    }
    if (scan_.is_lost())
        return false;
    const std::optional<core::Frontier> &start = standing_.checkpoint.start_frontier;
    if (after == 0 && !is_over() && !(start && start->covers(xid, 0)))
        router_.remember(xid);
    stop_ ? writer_.break_off() : writer_.end_transaction(model.number(Change::position));
    return true;
}

bool Delivery::pass_position(const Envelope &envelope, int64 position, const core::Transaction &transaction) {
    router_.enter(position);
    if (!transaction.places.empty() && router_.can_skip(transaction.head.xid))
        return writer_.end_transaction(position), true;
    if (position >= next_version_ && !enter_version(position))
        return false;
    Change model;
    model.version = next_version_;
    model[Change::epoch] = Int64GetDatum(envelope.epoch);
    model[Change::position] = Int64GetDatum(position);
    model[Change::commit_lsn] = UInt64GetDatum(transaction.head.commit_lsn);
    model[Change::committed_at] = TimestampTzGetDatum(transaction.head.committed_at);
    int64 after = position == start_.position ? start_.ordinal : 0;
    if (const Checkpoint &checkpoint = standing_.checkpoint;
        checkpoint.later_snapshot != 0 && position == checkpoint.later_snapshot_position)
        return pass_snapshot(checkpoint.later_snapshot, checkpoint.later_snapshot_epoch, position, after);
    if (transaction.places.empty())
        return pass_insertion(envelope, transaction.head, model, after);
    ids_.begin(envelope.epoch, transaction.head, "");
    model[Change::xid] = UInt64GetDatum(transaction.head.xid);
    return pass_transaction(model, transaction, after);
}

bool Delivery::pass_log(int64 position) {
    MemoryContext context = pg::make_context("trickle envelope");
    int64 gap = standing_.gap();
    for (bool is_kept = true; position <= standing_.progress.head && position < gap && !is_over();
         MemoryContextReset(context)) {
        CHECK_FOR_INTERRUPTS();
        pg::in_context(context, [&] {
            // One that the group has been let past.
            if (gap_after(standing_.progress, position - 1) == position)
                return writer_.end_transaction(position++);
            std::optional<Envelope> envelope = find_envelope(standing_.group.stream, position);
            if (!(is_kept = envelope.has_value()))
                return;
            for (const core::Transaction &transaction : envelope->open().subspan(position - envelope->first))
                if (is_kept && !is_over() && position <= standing_.progress.head)
                    is_kept = pass_position(*envelope, position++, transaction);
        });
        if (!is_kept)
            return false;
    }
    if (position >= gap && !is_over())
        stop_ = Stop{pg::reseed_required, gap, standing_.loss_ahead()};
    return true;
}

bool Delivery::run() {
    const Checkpoint &checkpoint = standing_.checkpoint;
    bool is_in_snapshot = checkpoint.snapshot != 0 && start_.passed() < checkpoint.position;
    stop_ = judge_.first_stop_through(start_.passed());
    bool is_kept = stop_ || ((!is_in_snapshot || pass_snapshot(checkpoint.snapshot, checkpoint.snapshot_epoch,
                                                               checkpoint.position, start_.ordinal)) &&
                             pass_log(writer_.place().passed() + 1));
    scan_.end();
    return is_kept;
}

} // namespace

Place cursor_of(const Standing &standing) {
    return standing.checkpoint.snapshot != 0 ? Place{standing.checkpoint.position, 0} : Place{standing.position()};
}

Delivered deliver(const Standing &standing, Place after, bool may_call, Sink sink) {
    Delivered delivered;
    bool is_kept = true;
    MemoryContext context = pg::make_context("trickle delivery");
    pg::run_with_output_settings(pg::owner_of(standing.group.stream), [&] {
        pg::in_context(context, [&] {
            Delivery delivery(standing, std::max(after, cursor_of(standing)), may_call, sink);
            is_kept = delivery.run();
            delivered = delivery.result();
        });
    });
    if (delivered.stop)
        delivered.stop->detail = pstrdup(delivered.stop->detail);
    MemoryContextDelete(context);
    if (is_kept)
        return delivered;
    // The group may have been moved past it meanwhile, and then it is let go of.
    Standing now = Standing::of(standing.group);
    now = standing.seat ? now.at_seat(*standing.seat) : now;
    if (now.loss() || cursor_of(now) <= delivered.place)
        raise_loss(standing.group, now.loss() ? now.loss() : "the feed no longer has its next changes");
    return delivered;
}

Hint note_delivery(const Standing &standing, const Delivered &delivered) {
    TimestampTz now = GetCurrentTimestamp();
    return change_hint(standing.hint_key(), [&](Hint &hint) {
        if (delivered.rows > 0) {
            hint.read_at = now;
            hint.page = delivered.start;
        }
        hint.delivered = std::max(hint.delivered, delivered.last_position);
        hint.reached = std::max(hint.reached, delivered.place.position);
        if (delivered.place.passed() >= hint.failed_at)
            hint.failed_at = 0;
        if (delivered.stop && delivered.stop->code == pg::decode_failed) {
            hint.failed_at = delivered.stop->position;
            hint.lacks_rows = delivered.stop->lacks_rows;
            hint.is_undecided = delivered.stop->is_undecided;
        }
    });
}

bool has_rest_of_transaction(Standing standing, Place place) {
    standing.hold.skipped_through = standing.checkpoint.position = place.position - 1;
    standing.checkpoint.snapshot = 0;
    standing.progress.head = place.position;
    Delivered next;
    return !pg::peek([&] { next = peek_next(standing, place); }) && next.rows > 0 &&
           next.last_position == place.position;
}

Delivered peek_next(const Standing &standing, Place after) {
    auto take = [](const Change &) { return false; };
    return deliver(standing, after, false, Sink::of(take));
}

} // namespace trickle::relay
