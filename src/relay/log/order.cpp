// A round takes the transactions that its snapshot sees and the stream's cursor does not. A transaction that waited
// for another, or saw it, is in a later round or has a greater commit LSN, so sorting each round by commit LSN is
// enough.
#include "relay/log/order.hpp"

#include "core/hash.hpp"
#include "feed/consumers/cleanup.hpp"
#include "feed/capture/pending.hpp"
#include "feed/buffers/reader.hpp"
#include "feed/capture/remains.hpp"
#include "feed/capture/setup.hpp"
#include "pg/fence.hpp"
#include "pg/session/locks.hpp"
#include "relay/streams/capture.hpp"
#include "relay/log/log.hpp"
#include "relay/schemas/transition.hpp"
#include "relay/log/worker.hpp"
#include "relay/log/retention.hpp"
#include "relay/insertions/insertions.hpp"

extern "C" {
#include "port/pg_bswap.h"
}

namespace trickle::relay {

namespace {

/// Sorts records by two numbers, and spills past work_mem.
class Sorter {
  public:
    void put(uint64 first, uint64 second, std::string_view head, std::string_view tail = {}) {
        resetStringInfo(record_);
        appendStringInfoSpaces(record_, VARHDRSZ);
        uint64 key[] = {pg_hton64(first), pg_hton64(second)};
        for (std::string_view piece : {core::bytes_of(key), head, tail})
            if (!piece.empty())
                pg::append(record_, piece);
        SET_VARSIZE(record_->data, record_->len);
        tuplesort_putdatum(sort_, PointerGetDatum(record_->data), false);
    }

    /// Calls `visit(head, tail)` for each, in order.
    template <class Head, class Visit>
    void drain(Visit visit) {
        tuplesort_performsort(sort_);
        for (Datum record; pg::next_sorted(sort_, record); pfree(DatumGetPointer(record))) {
            std::string_view rest = pg::payload(record).substr(2 * sizeof(uint64));
            Head head;
            memcpy(&head, rest.data(), sizeof head);
            visit(head, rest.substr(sizeof head));
        }
        tuplesort_end(sort_);
    }

  private:
    Tuplesortstate *sort_ = tuplesort_begin_datum(BYTEAOID, lookup_type_cache(BYTEAOID, TYPECACHE_LT_OPR)->lt_opr,
                                                  InvalidOid, false, work_mem, nullptr, TUPLESORT_NONE);
    StringInfo record_ = makeStringInfo();
};

bool is_decoded(const core::RunPlace &part) {
    return part.run >= feed::first_decoded_run;
}

/// Not from the caches, which learn of a commit only after the relay is woken for it.
bool is_in_catalog(Oid table) {
    Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
    bool is_found = pg::class_of(table, snapshot).has_value();
    UnregisterSnapshot(snapshot);
    return is_found;
}

struct BatchSeen {
    core::TransactionHead transaction;
    core::RunPlace part;
};

class Round {
  public:
    Round(const Stream &stream, const core::Frontier &cursor, const core::Frontier &to)
        : stream_(stream), cursor_(cursor), to_(to) {}

    void scan(Oid leaf, bool has_left);
    /// Takes whatever is there, with no proof that it is all.
    void salvage(Oid leaf, bool has_left);
    bool has_changes() const { return has_changes_; }
    Ordered finish(const Shape &before, const Shape &after);
    void discard() {
        batches_.drain<BatchSeen>([](const BatchSeen &, std::string_view) {});
    }

  private:
    template <class EachBatch>
    void take(Oid leaf, bool has_left, EachBatch each_batch);
    void find_first_unseen(const feed::Source &source);
    void gather(Sorter &transactions);

    const Stream &stream_;
    core::Frontier cursor_;
    core::Frontier to_;
    /// By transaction, run and source.
    Sorter batches_;
    bool has_batches_ = false;
    bool has_changes_ = false;
    pg::Vector<Sighting> marks_;
    /// The first commit in the WAL that the snapshot does not see.
    XLogRecPtr first_unseen_ = PG_UINT64_MAX;
};

template <class EachBatch>
void Round::take(Oid leaf, bool has_left, EachBatch each_batch) {
    pg::Vector<core::Xid> writers;
    each_batch([&](const feed::SegmentScan &batch) {
        if (cursor_.covers(batch.xid(), batch.flush()))
            return;
        has_batches_ = true;
        if (batch.flush() == feed::prepared_flush || batch.changes() < 0)
            return;
        has_changes_ |= batch.changes() > 0;
        if (has_left && batch.changes() > 0)
            writers.push_back(batch.xid());
        if (batch.flush() >= static_cast<uint64>(feed::Mark::Altered))
            marks_.push_back(
                {leaf, static_cast<feed::Mark>(batch.flush()), batch.xid(), batch.commit_lsn(), batch.written_at()});
        BatchSeen seen{{batch.xid(), batch.commit_lsn(), batch.written_at(), batch.size() + feed::batch_overhead},
                       {batch.flush() >> feed::run_shift, leaf, static_cast<uint32>(batch.changes())}};
        batches_.put(seen.transaction.xid, seen.part.run, core::bytes_of(seen));
    });
    // There is no telling whether the transaction that took it out wrote to it before that or after.
    for (Sighting &seen : writers.empty() || feed::find_remains(leaf) ? pg::Vector<Sighting>() : marks_)
        if (seen.leaf == leaf && seen.mark == feed::Mark::MovedEmpty && writers.contains(seen.xid))
            seen.mark = feed::Mark::Altered;
}

void Round::scan(Oid leaf, bool has_left) {
    std::optional<feed::Subscription> subscription = feed::find_subscription(stream_.view, leaf);
    std::optional<feed::Source> source = feed::find_source(leaf);
    if (!subscription || !source || (feed::capture_stamp(leaf) == 0 && is_in_catalog(leaf)))
        ereport(ERROR, errcode(pg::history_lost),
                errmsg("the capture of table %s was interrupted", pg::qualified_name(leaf)));
    take(leaf, has_left,
         [&](auto visit) { feed::Reader(leaf, feed::place_in(*subscription, cursor_), to_).each(visit); });
    if (source->method == feed::Method::Wal)
        find_first_unseen(*source);
}

void Round::salvage(Oid leaf, bool has_left) {
    std::optional<feed::Subscription> subscription = feed::find_subscription(stream_.view, leaf);
    std::optional<feed::Source> source = feed::find_source(leaf);
    if (!subscription || !source)
        return;
    core::Frontier from = feed::place_in(*subscription, cursor_);
    // It waits for the decoder.
    if (ErrorData *error = pg::attempt([&] { feed::Reader(leaf, from, to_); });
        error && error->sqlerrcode != pg::history_lost)
        ReThrowError(error);
    take(leaf, has_left, [&](auto visit) {
        feed::each_batch(*source, from, to_, [&](const feed::SegmentScan &batch) { return visit(batch), true; });
    });
}

/// Commits do not become visible in quite the order of their records. The ones after this wait for it, so that
/// commit_lsn never goes down.
void Round::find_first_unseen(const feed::Source &source) {
    feed::each_batch(source, to_, {.xmax = UINT64_MAX}, [&](const feed::SegmentScan &batch) {
        if (batch.flush() >= feed::first_decoded_flush && !batch.is_empty())
            first_unseen_ = std::min(first_unseen_, batch.commit_lsn());
        return true;
    });
}

/// Turns the batches into a record for each transaction.
void Round::gather(Sorter &transactions) {
    core::TransactionHead head{};
    pg::Vector<core::RunPlace> places;
    auto close = [&] {
        // A writer whose commit LSN is the end of another's commit record commits later.
        if (!places.empty())
            transactions.put(head.commit_lsn, head.xid | (is_decoded(places.back()) ? 0 : uint64{1} << 63),
                             core::bytes_of(head),
                             {reinterpret_cast<const char *>(places.begin()), places.span().size_bytes()});
        places.truncate(0);
    };
    batches_.drain<BatchSeen>([&](const BatchSeen &batch, std::string_view) {
        if (batch.transaction.xid != head.xid) {
            close();
            head = {batch.transaction.xid, 0, batch.transaction.committed_at, 0};
        }
        head.commit_lsn = std::max(head.commit_lsn, batch.transaction.commit_lsn);
        head.committed_at = std::max(head.committed_at, batch.transaction.committed_at);
        head.bytes += batch.transaction.bytes;
        for (int i = places.size() - 1; i >= 0 && places[i].run == batch.part.run; i--)
            if (places[i].source == batch.part.source) {
                places[i].changes += batch.part.changes;
                return;
            }
        if (batch.part.changes > 0)
            places.push_back(batch.part);
    });
    close();
}

Ordered Round::finish(const Shape &before, const Shape &after) {
    Progress progress = get_progress(stream_.view);
    pg::Vector<Transition> steps = transitions_between(before, after, marks_.span(),
                                                       take_alterations(stream_.view, to_).span(), progress.is_denied);
    Sorter transactions;
    gather(transactions);

    int64 old_head = progress.head;
    LogWriter log(progress, cursor_);
    pg::Vector<SchemaVersion> versions;
    auto begin_versions_through = [&](XLogRecPtr commit_lsn) {
        while (versions.size() < steps.size() && steps[versions.size()].begins_at() <= commit_lsn) {
            const Transition &step = steps[versions.size()];
            core::TransactionHead cause = step.cause();
            cause.commit_lsn = std::max(cause.commit_lsn, progress.commit_lsn + 1);
            log.append({cause, {}});
            versions.push_back({progress.head, 0, step.shape(), step.causes()});
            // A place for the snapshot of a reset: a consumer that has seen the marker's would take it for read.
            if (std::ranges::any_of(step.shape().tables, &Table::has_other_rows))
                log.append({{0, cause.commit_lsn, cause.committed_at, 0}, {}});
        }
    };
    pg::Vector<core::Xid> unordered;
    unordered.append(to_.running);
    pg::Vector<core::RunPlace> places;
    transactions.drain<core::TransactionHead>([&](core::TransactionHead head, std::string_view rest) {
        if (head.commit_lsn > first_unseen_ && steps.empty()) {
            unordered.push_back(head.xid);
            return;
        }
        begin_versions_through(head.commit_lsn);
        places.truncate(0);
        for (core::RunPlace part{}; !rest.empty(); rest.remove_prefix(sizeof part))
            if (memcpy(&part, rest.data(), sizeof part); steps.empty() || steps[0].includes(part.source, head))
                places.push_back(part);
        if (places.empty())
            return;
        // A writer's own commit LSN is taken a little before it commits, and may be overtaken by another round's. So
        // may a commit record, by a round that has a schema change and so cannot wait.
        head.commit_lsn = std::max(head.commit_lsn, progress.commit_lsn + 1);
        log.append({head, places.span()});
    });
    begin_versions_through(PG_UINT64_MAX);
    bool has_cut = is_asked(pg::Lock::Cut, stream_.view);
    if (has_cut)
        log.append({{0, cut_lsn, GetCurrentTimestamp(), 0}, {}});
    log.finish();

    for (const SchemaVersion &version : versions)
        store_schema_version(stream_.view, {version.position, progress.head, version.shape, version.causes});
    if (has_batches_ || !versions.empty() || has_cut) {
        std::ranges::sort(unordered);
        feed::store_cursor(stream_.view, {to_.xmax, unordered.span()});
    }
    if (std::exchange(progress.error, nullptr) || progress.head != old_head) {
        progress.is_denied = false;
        store_progress(progress);
        pg::wait_point("stream_ordered");
    }
    return {progress.head != old_head, unordered.span().size() > to_.running.size()};
}

pg::Vector<Oid> leaves_of_either(const Shape &before, const Shape &after) {
    pg::Vector<Oid> leaves = before.leaves();
    for (Oid leaf : after.leaves())
        if (!before.table_of(leaf))
            leaves.push_back(leaf);
    return leaves;
}

} // namespace

void order_remains(const Stream &stream, const core::Frontier &to, const Shape &shape) {
    std::optional<core::Frontier> cursor = feed::find_cursor(stream.view);
    if (!cursor || !is_kept_after(stream.view, cursor))
        return;
    Shape before = schema_version_at(stream.view, PG_INT64_MAX).shape;
    Round round(stream, *cursor, to);
    for (Oid leaf : leaves_of_either(before, shape))
        round.salvage(leaf, !shape.table_of(leaf));
    if (round.has_changes()) {
        Progress progress = get_progress(stream.view);
        store_schema_version(stream.view, {++progress.head, progress.head, before});
        store_progress(progress);
        round.finish(before, shape);
    } else {
        round.discard();
    }
}

Ordered order_transactions(const Stream &stream) {
    if (get_progress(stream.view).is_broken())
        return {};
    Inserter inserter(stream);
    Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
    core::Frontier to = feed::committed_frontier(snapshot);
    Shape before = schema_version_at(stream.view, PG_INT64_MAX).shape, after = present_shape(stream, snapshot);

    // What no command of ours has seen coming, such as a table that has joined the publication.
    Shape added;
    for (const Table &table : after.tables)
        for (const Leaf &leaf : table.leaves)
            if (!before.table_of(leaf.table) && !feed::find_subscription(stream.view, leaf.table))
                added.tables.push_back({table.root, table.name, {}, {}, {leaf}});
    for (Oid leaf : subscribe_to_new(stream.view, added))
        feed::mark(leaf, feed::Mark::RowsChanged);
    if (!added.tables.empty())
        return UnregisterSnapshot(snapshot), Ordered{.has_more = true};

    std::optional<core::Frontier> cursor = feed::find_cursor(stream.view);
    if (!cursor)
        ereport(ERROR, errcode(pg::history_lost), errmsg("the stream's place in the feed was lost"));
    Round round(stream, cursor.value_or(to), to);
    for (Oid leaf : leaves_of_either(before, after))
        round.scan(leaf, !after.table_of(leaf));
    Ordered ordered = round.finish(before, after);
    ordered.has_news |= !ordered.has_more && inserter.insert(snapshot, after);
    UnregisterSnapshot(snapshot);
    // At once, since a group that goes on past the marker would otherwise seem to have all there is.
    for (const Group &group :
         before.tables.size() != after.tables.size() ? groups_of(stream.view) : pg::Vector<Group>())
        if (std::optional<Standing> standing =
                pg::try_lock(pg::Lock::Cursor, group.id, ExclusiveLock) ? Standing::find(group.id) : std::nullopt)
            ask_for_backfills(*standing);
    ordered.has_insertions = has_insertions(stream.view);
    return ordered;
}

} // namespace trickle::relay
