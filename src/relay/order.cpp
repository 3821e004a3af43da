// A round takes the transactions that its snapshot sees and the stream's cursor does not. A transaction that waited
// for another, or saw it, is in a later round or has a greater stamp, so sorting each round by stamp is enough.
#include "relay/order.hpp"

#include "core/hash.hpp"
#include "feed/cleanup.hpp"
#include "feed/pending.hpp"
#include "feed/reader.hpp"
#include "feed/remains.hpp"
#include "feed/setup.hpp"
#include "pg/fence.hpp"
#include "pg/locks.hpp"
#include "relay/capture.hpp"
#include "relay/log.hpp"
#include "relay/transition.hpp"
#include "relay/worker.hpp"
#include "relay/retention.hpp"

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

bool is_decoded(const core::Part &part) {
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
    core::Part part;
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
        if (batch.flush() == feed::prepared_flush || batch.changes() == feed::interruption)
            return;
        has_changes_ |= batch.changes() > 0;
        if (has_left && batch.changes() > 0)
            writers.push_back(batch.xid());
        if (batch.flush() >= static_cast<uint64>(feed::Mark::Altered))
            marks_.push_back(
                {leaf, static_cast<feed::Mark>(batch.flush()), batch.xid(), batch.stamp(), batch.written_at()});
        BatchSeen seen{{batch.xid(), batch.stamp(), batch.written_at(), batch.size() + feed::batch_overhead},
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
            first_unseen_ = std::min(first_unseen_, batch.stamp());
        return true;
    });
}

/// Turns the batches into a record for each transaction.
void Round::gather(Sorter &transactions) {
    core::TransactionHead head{};
    pg::Vector<core::Part> parts;
    auto close = [&] {
        // A writer whose stamp is the end of another's commit record commits later.
        if (!parts.empty())
            transactions.put(head.stamp, head.xid | (is_decoded(parts.back()) ? 0 : uint64{1} << 63),
                             core::bytes_of(head),
                             {reinterpret_cast<const char *>(parts.begin()), parts.span().size_bytes()});
        parts.truncate(0);
    };
    batches_.drain<BatchSeen>([&](const BatchSeen &batch, std::string_view) {
        if (batch.transaction.xid != head.xid) {
            close();
            head = {batch.transaction.xid, 0, batch.transaction.committed_at, 0};
        }
        head.stamp = std::max(head.stamp, batch.transaction.stamp);
        head.committed_at = std::max(head.committed_at, batch.transaction.committed_at);
        head.bytes += batch.transaction.bytes;
        for (int i = parts.size() - 1; i >= 0 && parts[i].run == batch.part.run; i--)
            if (parts[i].source == batch.part.source) {
                parts[i].changes += batch.part.changes;
                return;
            }
        if (batch.part.changes > 0)
            parts.push_back(batch.part);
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
    pg::Vector<Era> eras;
    auto begin_eras_through = [&](XLogRecPtr stamp) {
        while (eras.size() < steps.size() && steps[eras.size()].begins_at() <= stamp) {
            const Transition &step = steps[eras.size()];
            core::TransactionHead cause = step.cause();
            cause.stamp = std::max(cause.stamp, progress.stamp + 1);
            log.append({cause, {}});
            eras.push_back({progress.head, 0, step.shape(), step.causes()});
            // A place for the snapshot of a reset: a consumer that has seen the marker's would take it for read.
            if (std::ranges::any_of(step.shape().tables, &Table::has_other_rows))
                log.append({{0, cause.stamp, cause.committed_at, 0}, {}});
        }
    };
    pg::Vector<core::Xid> unordered;
    unordered.append(to_.running);
    pg::Vector<core::Part> parts;
    transactions.drain<core::TransactionHead>([&](core::TransactionHead head, std::string_view rest) {
        if (head.stamp > first_unseen_ && steps.empty()) {
            unordered.push_back(head.xid);
            return;
        }
        begin_eras_through(head.stamp);
        parts.truncate(0);
        for (core::Part part{}; !rest.empty(); rest.remove_prefix(sizeof part))
            if (memcpy(&part, rest.data(), sizeof part); steps.empty() || steps[0].includes(part.source, head))
                parts.push_back(part);
        if (parts.empty())
            return;
        // A writer's own stamp is taken a little before it commits, and may be overtaken by another round's. So may a
        // commit record, by a round that has a schema change and so cannot wait.
        head.stamp = std::max(head.stamp, progress.stamp + 1);
        log.append({head, parts.span()});
    });
    begin_eras_through(PG_UINT64_MAX);
    bool has_cut = is_asked(pg::Lock::Cut, stream_.view);
    if (has_cut)
        log.append({{0, cut_stamp, GetCurrentTimestamp(), 0}, {}});
    log.finish();

    for (const Era &era : eras)
        store_era(stream_.view, {era.position, progress.head, era.shape, era.causes});
    if (has_batches_ || !eras.empty() || has_cut) {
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
    Shape before = era_at(stream.view, PG_INT64_MAX).shape;
    Round round(stream, *cursor, to);
    for (Oid leaf : leaves_of_either(before, shape))
        round.salvage(leaf, !shape.table_of(leaf));
    if (round.has_changes()) {
        Progress progress = get_progress(stream.view);
        store_era(stream.view, {++progress.head, progress.head, before});
        store_progress(progress);
        round.finish(before, shape);
    } else {
        round.discard();
    }
}

Ordered order_transactions(const Stream &stream) {
    if (get_progress(stream.view).is_broken())
        return {};
    Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
    core::Frontier to = feed::committed_frontier(snapshot);
    Shape before = era_at(stream.view, PG_INT64_MAX).shape, after = present_shape(stream, snapshot);
    UnregisterSnapshot(snapshot);

    // What no command of ours has seen coming, such as a table that has joined the publication.
    Shape added;
    for (const Table &table : after.tables)
        for (const Leaf &leaf : table.leaves)
            if (!before.table_of(leaf.table) && !feed::find_subscription(stream.view, leaf.table))
                added.tables.push_back({table.root, table.name, {}, {}, {leaf}});
    for (Oid leaf : subscribe_to_new(stream.view, added))
        feed::mark(leaf, feed::Mark::RowsChanged);
    if (!added.tables.empty())
        return {.has_more = true};

    std::optional<core::Frontier> cursor = feed::find_cursor(stream.view);
    if (!cursor)
        ereport(ERROR, errcode(pg::history_lost), errmsg("the stream's place in the feed was lost"));
    Round round(stream, cursor.value_or(to), to);
    for (Oid leaf : leaves_of_either(before, after))
        round.scan(leaf, !after.table_of(leaf));
    return round.finish(before, after);
}

} // namespace trickle::relay
