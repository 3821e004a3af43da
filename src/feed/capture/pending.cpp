// Changes wait in chunks, each a batch under construction that belongs to one subtransaction level.
//
// A flush writes every chunk, but under the subtransaction that is current then. If that one aborts, it takes
// along rows that belong to its ancestors. So an ancestor's chunk is kept after it is written, and counts as
// unwritten again on such an abort; it is freed once the write has been committed down to its own level.
#include "feed/capture/pending.hpp"

#include "feed/buffers/buffer.hpp"
#include "feed/capture/encode.hpp"
#include "feed/consumers/janitor.hpp"
#include "pg/session/locks.hpp"
#include "pg/session/settings.hpp"
#include "feed/buffers/dates.hpp"

namespace trickle::feed {

namespace {

struct Chunk {
    Oid source;
    Oid segment;
    uint64 layout_serial;
    int level;
    /// The level at which it was written; zero while unwritten.
    int written_level;
    int changes;
    int header_size;
    /// As start_batch() lays it out.
    StringInfoData bytes;
};

struct Buffered {
    Oid source;
    Oid segment;
    bool operator==(const Buffered &) const = default;
};

struct Transaction {
    MemoryContext context = nullptr;
    /// In order of creation, so levels never fall along it.
    pg::Vector<Chunk> chunks;
    pg::Vector<Oid> changed_sources;
    bool changes_ordered_source = false;
    /// The sources whose readers must learn when it commits: ordered ones, and those with a part written long before.
    pg::Vector<Buffered> awaiting_commit;
    /// The last command that has changed each source, even if that was rolled back.
    struct LastChange {
        Oid source;
        CommandId command;
    };
    pg::Vector<LastChange> last_changes;
    Size unwritten_bytes = 0;
    uint64 last_flush = 0;
    /// Another extension's pre-commit callback may still write after ours has run.
    bool write_through = false;
};

Transaction transaction;
pg::Vector<CommitListener> commit_listeners;
void (*ordered_commit_listener)() = nullptr;
void (*change_listener)(Oid source) = nullptr;

void write_now(Oid source, Oid segment, uint64 flush, int changes, const bytea *bytes, bool has_lead = false) {
    XLogRecPtr commit_lsn = transaction.changes_ordered_source ? GetXLogInsertRecPtr() : InvalidXLogRecPtr;
    write_batch(source, segment,
                {U64FromFullTransactionId(GetTopFullTransactionId()), flush, changes, dated(GetCurrentTimestamp()),
                 commit_lsn, bytes, has_lead});
}

/// The chunk among the first `count` that `size` more bytes of this source can join without changing their order.
Chunk *open_chunk(int count, Oid source, uint64 layout_serial, int level, Size size) {
    for (int i = count - 1; i >= 0 && transaction.chunks[i].level == level; i--) {
        Chunk &chunk = transaction.chunks[i];
        if (chunk.source == source) {
            bool fits = chunk.bytes.len + size <= inline_batch_size;
            return fits && chunk.written_level == 0 && chunk.layout_serial == layout_serial ? &chunk : nullptr;
        }
    }
    return nullptr;
}

Chunk *add_chunk(const Layout &layout, int level) {
    note_change(layout.source, layout.is_ordered);
    change_listener(layout.source);
    return pg::in_context(transaction.context, [&] {
        if (layout.is_ordered)
            transaction.awaiting_commit.intern({layout.source, layout.segment});
        StringInfoData bytes = start_batch(layout, batch_lead);
        return &transaction.chunks.push_back(
            {layout.source, layout.segment, layout.serial, level, 0, 0, bytes.len, bytes});
    });
}

/// The command counts as used, so that the next statement has a later one.
void note_command(Oid source) {
    pg::Vector<Transaction::LastChange> &all = transaction.last_changes;
    auto *known = !all.empty() && all.back().source == source
                      ? &all.back()
                      : std::ranges::find(all, source, &Transaction::LastChange::source);
    if (known == all.end()) {
        MemoryContext outer = MemoryContextSwitchTo(transaction.context);
        known = &all.push_back({source, 0});
        MemoryContextSwitchTo(outer);
    }
    known->command = GetCurrentCommandId(true);
}

/// Frees the chunks that are `finished`, and counts what is left to write.
template <class Finished>
void sweep(Finished finished) {
    int kept = 0;
    transaction.unwritten_bytes = 0;
    for (Chunk &chunk : transaction.chunks) {
        if (finished(chunk)) {
            pfree(chunk.bytes.data);
            continue;
        }
        if (chunk.written_level == 0)
            transaction.unwritten_bytes += chunk.bytes.len;
        transaction.chunks[kept++] = chunk;
    }
    transaction.chunks.truncate(kept);
}

bool is_spent(const Chunk &chunk) {
    return chunk.changes == 0 || chunk.written_level == chunk.level;
}

/// Hands the chunks of a committing subtransaction to its parent. They are merged where they fit, so that a
/// loop with an exception block for each row does not write a batch for each.
void commit_level(int level) {
    for (int i = 0; i < transaction.chunks.size(); i++) {
        Chunk &chunk = transaction.chunks[i];
        chunk.written_level = std::min(chunk.written_level, level - 1);
        if (chunk.level < level)
            continue;
        chunk.level = level - 1;
        int size = chunk.bytes.len - chunk.header_size;
        Chunk *earlier = open_chunk(i, chunk.source, chunk.layout_serial, chunk.level, size);
        if (earlier && earlier->changes > 0 && earlier->bytes.len + size < earlier->bytes.maxlen) {
            appendBinaryStringInfoNT(&earlier->bytes, chunk.bytes.data + chunk.header_size, size);
            earlier->changes += std::exchange(chunk.changes, 0);
        }
    }
    sweep(is_spent);
}

void abort_level(int level) {
    for (Chunk &chunk : transaction.chunks)
        if (chunk.written_level >= level)
            chunk.written_level = 0;
    sweep([&](const Chunk &chunk) { return chunk.level >= level; });
}

void on_subtransaction(SubXactEvent event, SubTransactionId, SubTransactionId, void *) {
    // Neither may raise, so neither allocates.
    if (event == SUBXACT_EVENT_COMMIT_SUB)
        commit_level(GetCurrentTransactionNestLevel());
    else if (event == SUBXACT_EVENT_ABORT_SUB)
        abort_level(GetCurrentTransactionNestLevel());
}

/// Each gets a batch now, if only for the time and the commit LSN: whoever waits for our locks will get a later one.
void flush_before_commit() {
    pg::Vector<Buffered> without_commit_lsn;
    for (const Buffered &ordered : transaction.awaiting_commit)
        if (std::ranges::none_of(transaction.chunks, [&](const Chunk &chunk) {
                return chunk.source == ordered.source && chunk.written_level == 0 && chunk.changes > 0;
            }))
            without_commit_lsn.push_back(ordered);
    flush();
    for (const Buffered &ordered : without_commit_lsn)
        write_now(ordered.source, ordered.segment, ++transaction.last_flush, 0, nullptr);
}

void on_transaction(XactEvent event, void *) {
    if (event == XACT_EVENT_PRE_COMMIT || event == XACT_EVENT_PRE_PREPARE) {
        transaction.write_through = true;
        flush_before_commit();
        if (transaction.changed_sources.empty())
            return;
        for (Oid relation : event == XACT_EVENT_PRE_PREPARE ? transaction.changed_sources : pg::Vector<Oid>())
            if (std::optional<Source> source = find_source(relation))
                write_now(relation, source->active_segment, prepared_flush, 0, nullptr);
        if (durability == logged_and_flushed && synchronous_commit < SYNCHRONOUS_COMMIT_ON)
            pg::set_for_transaction("synchronous_commit", "on");
        pg::wait_point("capture_flushed");
        return;
    }
    if (event == XACT_EVENT_COMMIT && !transaction.changed_sources.empty())
        for (CommitListener listener : commit_listeners)
            listener(transaction.changed_sources.span());
    if (event == XACT_EVENT_COMMIT && ordered_commit_listener && transaction.changes_ordered_source)
        ordered_commit_listener();
    transaction = {};
    restart_sequence();
    summon_janitor_if_due();
}

} // namespace

void install_transaction_callbacks() {
    RegisterXactCallback(on_transaction, nullptr);
    RegisterSubXactCallback(on_subtransaction, nullptr);
}

void note_change(Oid source, bool is_ordered) {
    transaction.changes_ordered_source |= is_ordered;
    if (transaction.context == nullptr)
        transaction.context = pg::make_context("trickle capture", TopTransactionContext);
    pg::in_context(transaction.context, [&] { transaction.changed_sources.intern(source); });
}

void mark(Oid relation, Mark mark) {
    if (std::optional<Source> source = find_source(relation); source && source->is_ordered) {
        flush();
        note_change(relation, true);
        write_now(relation, source->active_segment, static_cast<uint64>(mark), 0, nullptr);
    }
}

void mark_interruption(const Source &source) {
    flush();
    note_change(source.relation, true);
    transaction.last_flush = start_of_next_run(transaction.last_flush);
    write_now(source.relation, source.active_segment, ++transaction.last_flush, interruption, nullptr);
}

void mark_origin(const Source &source, TimestampTz time) {
    flush();
    note_change(source.relation, source.is_ordered);
    write_batch(source.relation, source.active_segment,
                {U64FromFullTransactionId(GetTopFullTransactionId()), ++transaction.last_flush, origin, time,
                 source.is_ordered ? GetXLogInsertRecPtr() : InvalidXLogRecPtr, nullptr});
}

void enqueue_in_same_run(const Layout &layout, const EncodedChange &change) {
    int level = GetCurrentTransactionNestLevel();
    Chunk *chunk = open_chunk(transaction.chunks.size(), layout.source, layout.serial, level, change.size());
    if (chunk == nullptr)
        chunk = add_chunk(layout, level);
    note_command(layout.source);
    int before = chunk->bytes.len;
    change.append_to(&chunk->bytes);
    chunk->changes++;
    transaction.unwritten_bytes += chunk->bytes.len - before;
    if (transaction.write_through)
        flush();
}

void enqueue(const Layout &layout, const EncodedChange &change) {
    enqueue_in_same_run(layout, change);
    if (transaction.unwritten_bytes <= max_run_bytes)
        return;
    for (const Chunk &chunk : transaction.chunks)
        pg::in_context(transaction.context, [&] { transaction.awaiting_commit.intern({chunk.source, chunk.segment}); });
    flush();
}

void flush() {
    if (transaction.chunks.empty())
        return;
    // Storing a large batch out of line needs a snapshot, and pre-commit has none.
    bool needs_snapshot = !ActiveSnapshotSet();
    if (needs_snapshot)
        PushActiveSnapshot(GetTransactionSnapshot());
    MemoryContext scratch = pg::make_context("trickle flush");
    MemoryContext outer = MemoryContextSwitchTo(scratch);
    transaction.last_flush = start_of_next_run(transaction.last_flush);
    for (Chunk &chunk : transaction.chunks) {
        if (chunk.written_level != 0 || chunk.changes == 0)
            continue;
        const bytea *sealed = seal_batch(chunk.bytes);
        write_now(chunk.source, chunk.segment, ++transaction.last_flush, chunk.changes, sealed,
                  is_in_place(sealed, chunk.bytes));
        chunk.written_level = GetCurrentTransactionNestLevel();
    }
    MemoryContextSwitchTo(outer);
    MemoryContextDelete(scratch);
    if (needs_snapshot)
        PopActiveSnapshot();
    sweep(is_spent);
}

bool has_changes_from(Oid source, CommandId command) {
    const auto *known = std::ranges::find(transaction.last_changes, source, &Transaction::LastChange::source);
    return known != transaction.last_changes.end() && known->command >= command;
}

int64 count_unwritten_changes(Oid source) {
    int64 count = 0;
    for (const Chunk &chunk : transaction.chunks)
        count += chunk.source == source && chunk.written_level == 0 ? chunk.changes : 0;
    return count;
}

pg::Vector<std::string_view> unwritten_batches(Oid source) {
    pg::Vector<std::string_view> batches;
    for (const Chunk &chunk : transaction.chunks)
        if (chunk.source == source && chunk.written_level == 0 && chunk.changes > 0)
            batches.push_back(pg::payload(PointerGetDatum(seal_batch(chunk.bytes))));
    return batches;
}

core::Frontier current_frontier() {
    flush();
    return unflushed_frontier();
}

core::Frontier unflushed_frontier() {
    core::Frontier frontier = committed_frontier(GetActiveSnapshot());
    frontier.own_xid = U64FromFullTransactionId(GetTopFullTransactionIdIfAny());
    frontier.own_flush = transaction.last_flush;
    return frontier;
}

core::Frontier present_frontier() {
    PushActiveSnapshot(GetLatestSnapshot());
    core::Frontier frontier = current_frontier();
    PopActiveSnapshot();
    return frontier;
}

void set_change_listener(void (*listener)(Oid source)) {
    change_listener = listener;
}

void add_commit_listener(CommitListener listener) {
    pg::in_context(TopMemoryContext, [&] { commit_listeners.push_back(listener); });
}

void set_ordered_commit_listener(void (*listener)()) {
    ordered_commit_listener = listener;
}

} // namespace trickle::feed
