// Making a batch of a stream's changes.
#include "pg/fence.hpp"
#include "pg/session/process.hpp"
#include "pg/values/json.hpp"
#include "relay/delivery/delivery.hpp"
#include "sync/pipeline/batch.hpp"
#include "sync/mapping/mapper.hpp"
#include "pg/session/identity.hpp"

namespace trickle::sync {

namespace {

using relay::Cell;
using relay::Change;
using relay::Place;
using Obstacle = Batch::Obstacle;

/// Also of those that make no record.
constexpr int max_changes = 200'000;

class Collector {
  public:
    /// Unless `is_careful`, a row that cannot be mapped raises. That spares the others a subtransaction each.
    Collector(const Generation &generation, Place start, std::span<const Refusal> refusals, bool is_careful);

    Batch run();

  private:
    /// Returns the error if it is the row's fault.
    template <class Work>
    ErrorData *attempt(Work work) const {
        return is_careful_ ? pg::attempt_on_data(work) : (work(), nullptr);
    }

    bool take(const Change &change);
    void take_marker(const Change &change);
    void add_truncate(const Change &change, Oid table, uint32 target, int32 part);
    void take_row(const Change &change);
    /// What a tally makes of a change.
    enum class Verdict { Send, LeaveOut, SendOldRowFirst };
    Verdict count(const Change &change, Mapper::Entry entry);
    TrickleRecord begin_record(const Change &change, TrickleOperation operation, uint32 target, int32 part);
    void add_row(const Change &change, Mapper::Entry entry, TrickleOperation operation, const Cell *row, int32 part);
    void add_poison(const TrickleRecord &record, const relay::Table &table, const Cell *row, const char *error,
                    int code);
    std::span<Poison> poisons_with(Oid table, TrickleText id) const;
    bool is_quarantined(Mapper::Entry entry, const Cell *row);
    void supersede(Poison &old, RecordPlace by);
    void block(Mapper::News news, const Change &change);
    void cut_before(int64 position);
    void finish();

    const Generation &generation_;
    std::span<const Refusal> refusals_;
    bool is_careful_;
    MemoryContext context_ = CurrentMemoryContext;
    Mapper mapper_;
    TextStore store_;
    StringInfo scratch_ = makeStringInfo();
    Batch batch_;
    Counter counter_{generation_, batch_.start};
    int changes_ = 0;
    Size poison_bytes_ = 0;
    /// In order of place, and of row hash.
    pg::Vector<Poison> by_place_;
    pg::Vector<Poison> by_row_;
};

Collector::Collector(const Generation &generation, Place start, std::span<const Refusal> refusals, bool is_careful)
    : generation_(generation), refusals_(refusals), is_careful_(is_careful),
      mapper_(generation), batch_{.start = start}, by_place_(relay::poisons_of(generation.id())),
      by_row_(by_place_.copy()) {
    std::ranges::sort(by_row_, {}, &Poison::row_hash);
}

void Collector::block(Mapper::News news, const Change &change) {
    batch_.obstacle = news == Mapper::News::RowsChanged ? Obstacle::RowsChanged : Obstacle::MappingChanged;
    batch_.obstacle_position = change.number(Change::position);
    batch_.obstacle_table = MemoryContextStrdup(
        context_, change.table ? change.table->name : TextDatumGetCString(change.get(Change::relation)));
}

TrickleRecord Collector::begin_record(const Change &change, TrickleOperation operation, uint32 target, int32 part) {
    return {.position = change.number(Change::position),
            .ordinal = change.number(Change::ordinal),
            .part = part,
            .operation = operation,
            .target = target,
            .flags = (change[Change::xid] ? 0 : TRICKLE_RECORD_OF_SNAPSHOT) |
                     (change.is_of_backfill ? TRICKLE_RECORD_OF_SNAPSHOT | TRICKLE_RECORD_OF_BACKFILL : 0),
            .change_id = change[Change::id] ? store_.keep(pg::payload(change.get(Change::id))) : TrickleText{},
            .committed_at = change[Change::committed_at] ? pg::unix_time(change.number(Change::committed_at)) : 0,
            .commit_lsn = change.get(Change::commit_lsn),
            .xid = change.get(Change::xid)};
}

std::span<Poison> Collector::poisons_with(Oid table, TrickleText id) const {
    if (by_row_.empty() || !id.data)
        return {};
    uint64 hash = row_hash(table, id);
    return {std::ranges::lower_bound(by_row_, hash, {}, &Poison::row_hash),
            std::ranges::upper_bound(by_row_, hash, {}, &Poison::row_hash)};
}

bool Collector::is_quarantined(Mapper::Entry entry, const Cell *row) {
    TextStore scratch;
    TrickleRecord record{};
    if (!by_row_.empty())
        attempt([&] { entry.mapping->add_key(record, row, scratch); });
    return std::ranges::any_of(poisons_with(entry.table, record.id),
                               [](const Poison &old) { return old.state != Poison::State::Superseded; });
}

void Collector::supersede(Poison &old, RecordPlace by) {
    if (old.place < by && std::exchange(old.state, Poison::State::Superseded) != Poison::State::Superseded)
        pg::in_context(context_, [&] { batch_.superseded.push_back(old.place); });
}

void Collector::take_marker(const Change &change) {
    std::string_view operation = pg::payload(change.get(Change::op));
    if (operation == "SCHEMA") {
        if (Mapper::News news = mapper_.judge(change); news != Mapper::News::Nothing)
            block(news, change);
        return;
    }
    const Targets &targets = mapper_.targets();
    if (!change.table) {
        for (int32 part = 0; operation == "SNAPSHOT_BEGIN" && part < targets.all.size(); part++)
            if (mapper_.is_in_snapshot(targets.all[part]))
                add_truncate(change, targets.all[part].table, part, part);
    } else if (const Target *target = targets.find(change.table->root)) {
        add_truncate(change, target->table, targets.index_of(target), 0);
    } else if (Mapper::Entry entry = mapper_.of(change); entry.mapping) {
        add_truncate(change, entry.table, entry.target, 0);
    } else {
        block(Mapper::News::MappingChanged, change);
    }
}

void Collector::add_truncate(const Change &change, Oid table, uint32 target, int32 part) {
    TrickleRecord record = begin_record(change, TRICKLE_TRUNCATE, target, part);
    pg::in_context(context_, [&] { batch_.records.push_back(record); });
    if (const Tally *tally = counter_.tally_of(table, change))
        counter_.take_truncate(*tally, change);
    for (Poison &old : by_row_)
        if (old.table == table)
            supersede(old, place_of(record));
}

void Collector::add_poison(const TrickleRecord &record, const relay::Table &table, const Cell *row, const char *error,
                           int code) {
    bool pauses = !mapper_.settings().quarantines || by_row_.size() >= max_quarantined;
    if (pauses && mapper_.settings().quarantines)
        error = psprintf("%s (and the quarantine is full)", error);
    PoisonRow described = describe_poison(record, table, row, error);
    Poison poison{place_of(record), pauses ? Poison::State::Pausing : Poison::State::Quarantined, table.root,
                  row_hash(table.root, record.id), core::hash_bytes(described.change_id)};
    pg::in_context(context_, [&] {
        batch_.poisons.push_back({poison,
                                  {pstrdup(described.change_id), described.operation, pstrdup(error),
                                   datumCopy(described.changes, false, -1),
                                   described.cells ? datumCopy(*described.cells, false, -1) : pg::NullableValue(),
                                   pstrdup(unpack_sql_state(code))}});
        by_row_.insert(static_cast<int>(std::ranges::lower_bound(by_row_, poison.row_hash, {}, &Poison::row_hash) -
                                        by_row_.begin()),
                       poison);
    });
    for (pg::NullableValue kept : {pg::NullableValue(described.changes), described.cells})
        poison_bytes_ += kept ? VARSIZE(DatumGetPointer(*kept)) : 0;
    if (pauses) {
        batch_.obstacle = Obstacle::Poison;
        batch_.obstacle_position = record.position;
    }
}

void Collector::add_row(const Change &change, Mapper::Entry entry, TrickleOperation operation, const Cell *row,
                        int32 part) {
    TrickleRecord record = begin_record(change, operation, entry.target, part);
    RecordPlace place = place_of(record);
    if (batch_.obstacle != Obstacle::None || std::ranges::binary_search(by_place_, place, {}, &Poison::place))
        return;
    bool is_wanted = true;
    ErrorData *error = attempt([&] { is_wanted = entry.mapping->map(record, row, store_); });
    if (!is_wanted)
        return;
    if (!record.change_id.data) {
        resetStringInfo(scratch_);
        appendStringInfo(scratch_, INT64_FORMAT ":%s:%s", change.number(Change::epoch), change.table->name,
                         record.key.data ? pg::from_utf8(view(record.key))
                                         : psprintf(INT64_FORMAT, record.ordinal - 1));
        record.change_id = store_.keep(scratch_->data);
    }

    for (Poison &old : poisons_with(entry.table, record.id))
        supersede(old, place);
    const Refusal *refusal = std::to_address(std::ranges::lower_bound(refusals_, place, {}, &Refusal::place));
    if (error || (refusal != refusals_.data() + refusals_.size() && refusal->place == place))
        return add_poison(record, *change.table, row, error ? error->message : refusal->message,
                          error ? error->sqlerrcode : pg::poison_record);
    // The change is no poison for lack of it.
    if (mapper_.wants_old_rows() && change.old_cells && record.operation != TRICKLE_INSERT)
        attempt([&] { entry.mapping->add_old_row(record, change.old_cells, store_); });
    pg::in_context(context_, [&] { batch_.records.push_back(record); });
}

Collector::Verdict Collector::count(const Change &change, Mapper::Entry entry) {
    const Tally *tally = counter_.tally_of(entry.table, change);
    if (!tally || counter_.needs_no_pieces(*tally))
        return tally && change.is_of_backfill ? Verdict::LeaveOut : Verdict::Send;
    const Mapping &mapping = *entry.mapping;
    bool is_keyed = mapping.target().is_keyed, lacks_old_row = false;
    if (change.is_of_backfill)
        return counter_.take_stored(*tally, change, mapping.identity_of(change.new_cells), is_keyed)
                   ? Verdict::Send
                   : Verdict::LeaveOut;
    for (const Cell *row : {change.old_cells, change.new_cells})
        if (row && is_keyed)
            counter_.take_key(*tally, change, mapping.identity_of(row));
        else if (row && row == change.old_cells)
            lacks_old_row = counter_.take_delete(*tally, change, mapping.identity_of(row));
        else if (row)
            counter_.take_insert(*tally, change, mapping.identity_of(row));
    return lacks_old_row ? Verdict::SendOldRowFirst : Verdict::Send;
}

void Collector::take_row(const Change &change) {
    Mapper::Entry entry = mapper_.of(change);
    const Cell *old_row = change.old_cells, *new_row = change.new_cells;
    if (entry.mapping == nullptr)
        return block(entry.news, change);
    batch_.has_backfill |= change.is_of_backfill;
    // It was written before a migration to more columns.
    if (!mapper_.is_for_log() && new_row && entry.mapping->reads_omitted(new_row))
        return block(Mapper::News::RowsChanged, change);
    // A quarantined record has the whole row, which a later mapping may read.
    if (old_row && new_row && !entry.mapping->changes_anything(new_row) && !is_quarantined(entry, new_row))
        return;
    Verdict verdict = count(change, entry);
    if (verdict == Verdict::LeaveOut)
        return;
    // A log is not to hear of a row that it never had. Elsewhere a needless DELETE does no harm, and mends a migration.
    if (bool is_left_out = false; old_row && mapper_.is_for_log() &&
                                  !attempt([&] { is_left_out = entry.mapping->leaves_out(old_row); }) && is_left_out)
        old_row = nullptr;
    // The destination may have a backfill's row already.
    if (old_row ? new_row && !entry.mapping->changes_key(new_row) : change.is_of_backfill && !mapper_.is_for_log())
        return add_row(change, entry, TRICKLE_UPDATE, new_row, 0);
    int32 part = 0;
    if (old_row && verdict == Verdict::SendOldRowFirst) {
        Change early = change;
        early.is_of_backfill = true;
        add_row(early, entry, TRICKLE_INSERT, old_row, part++);
    }
    if (old_row)
        add_row(change, entry, TRICKLE_DELETE, old_row, part++);
    if (new_row)
        add_row(change, entry, TRICKLE_INSERT, new_row, part);
}

bool Collector::take(const Change &change) {
    if (!mapper_.passes_over(change))
        change.old_cells || change.new_cells ? take_row(change) : take_marker(change);
    Size bytes = batch_.bytes = store_.size() + poison_bytes_ + batch_.records.size() * sizeof(TrickleRecord) +
                                3 * counter_.counts.size() * sizeof(RowCount);
    // A transaction that has needed several batches shares none, so that nothing else waits for its end.
    bool is_enough = batch_.records.size() >= mapper_.settings().max_rows || batch_.continues();
    return batch_.obstacle == Obstacle::None && bytes < Batch::max_bytes && ++changes_ < max_changes &&
           !(change.ends_transaction() && is_enough);
}

/// The marks on the quarantine stay: what has superseded a record is written or quarantined in its turn.
void Collector::cut_before(int64 position) {
    batch_.records.keep_if([&](const TrickleRecord &record) { return record.position < position; });
    batch_.poisons.keep_if([&](const Batch::NewPoison &each) { return each.poison.place.position < position; });
    counter_.counts.keep_if([&](const RowCount &each) { return each.place.position < position; });
    batch_.end = {position - 1};
    batch_.obstacle = Obstacle::None;
}

void Collector::finish() {
    pg::Vector<TrickleRecord> &records = batch_.records;
    if (mapper_.is_for_log() && records.empty() && batch_.continues() && batch_.ends_transaction())
        records.push_back({.position = batch_.end.position,
                           .ordinal = Place::whole,
                           .operation = TRICKLE_COMMIT,
                           .change_id = store_.keep(psprintf(INT64_FORMAT ":COMMIT", batch_.end.position))});
    for (int i = 0; i < records.size(); i++)
        if (i + 1 < records.size() ? records[i + 1].position != records[i].position : batch_.ends_transaction())
            records[i].flags |= TRICKLE_RECORD_ENDS_TRANSACTION;
    if (!mapper_.is_for_log())
        fold({records.begin(), records.end()}, mapper_.targets().all.size());
    if (counter_.has_tallies())
        batch_.counts = counter_.counts;
    if (batch_.ends_transaction())
        batch_.mark = mark_of(generation_.group().stream, batch_.end.position);
}

Batch Collector::run() {
    auto sink = [&](const Change &change) { return take(change); };
    relay::Delivered delivered;
    auto deliver = [&] {
        delivered =
            relay::deliver(generation_.standing, batch_.start, false, relay::Sink::of(sink, relay::Form::Cells));
    };
    pg::as_session_of(generation_.owner(), [&] {
        mapper_.settings().options.has("transform") ? pg::with_timeout(mapper_.settings().timeout, deliver) : deliver();
    });
    relay::note_delivery(generation_.standing, delivered);
    // What precedes a gap goes first.
    if (delivered.stop && delivered.place <= batch_.start)
        delivered.stop->raise(generation_.group());
    batch_.end = delivered.place;
    batch_.is_full = delivered.is_full || delivered.stop;
    // The transactions before one that is stuck, or too large to share a batch, go first.
    bool is_stuck = batch_.obstacle != Obstacle::None;
    if (int64 last = is_stuck ? batch_.obstacle_position : batch_.end.position;
        (is_stuck || !batch_.ends_transaction()) && Place{last - 1} > batch_.start)
        cut_before(last);
    if (batch_.obstacle == Obstacle::None)
        finish();
    return batch_;
}

} // namespace

Batch collect_batch(const Generation &generation, Place after, std::span<const Refusal> refusals) {
    Place start = std::max(after, relay::cursor_of(generation.standing));
    Batch batch;
    MemoryContext hasty = pg::make_context("trickle batch");
    ErrorData *error = pg::attempt(
        [&] { pg::in_context(hasty, [&] { batch = Collector(generation, start, refusals, false).run(); }); });
    if (error == nullptr)
        return batch;
    MemoryContextDelete(hasty);
    return Collector(generation, start, refusals, true).run();
}

uint64 mark_of(Oid stream, int64 position) {
    std::optional<relay::Envelope> envelope = relay::find_envelope(stream, position);
    if (!envelope)
        return 0;
    const core::TransactionHead &head = envelope->open()[position - envelope->first].head;
    core::Digest digest;
    for (uint64 part : {static_cast<uint64>(envelope->epoch), head.commit_lsn, head.xid})
        digest.add(part);
    return digest.value();
}

// Finding the records of a batch that later ones undo.

void fold(std::span<TrickleRecord> records, int target_count) {
    auto *is_truncated = pg::make_array<bool>(target_count);
    // For each key, its last record.
    std::size_t mask = std::bit_ceil(2 * records.size() + 1) - 1;
    auto **slots = pg::make_array<TrickleRecord *>(mask + 1);
    for (std::size_t i = records.size(); i-- > 0;) {
        TrickleRecord &record = records[i];
        if (is_truncated[record.target]) {
            record.flags |= TRICKLE_RECORD_SUPERSEDED;
        } else if (record.operation == TRICKLE_TRUNCATE) {
            is_truncated[record.target] = true;
        } else {
            std::size_t at = core::hash_bytes(view(record.id), record.target) & mask;
            while (slots[at] && (slots[at]->target != record.target || view(slots[at]->id) != view(record.id)))
                at = (at + 1) & mask;
            if (slots[at])
                record.flags |= TRICKLE_RECORD_SUPERSEDED;
            else
                slots[at] = &record;
            // The key's first record has the last word.
            slots[at]->flags &= ~TRICKLE_RECORD_FRESH;
            slots[at]->flags |= record.operation == TRICKLE_INSERT ? TRICKLE_RECORD_FRESH : 0;
        }
    }
    pfree(static_cast<void *>(slots));
}

} // namespace trickle::sync
