#include "relay/log/runs.hpp"

#include "feed/capture/encode.hpp"
#include "pg/fence.hpp"

namespace trickle::relay {

namespace {

/// Each keeps a few pages pinned.
constexpr int max_open_buffers = 16;

void add_batch(Oid source, const feed::SegmentScan &scan, pg::Vector<Entry> &entries) {
    int expected = entries.size() + scan.changes();
    // One that is larger than a page has been fetched into memory of its own.
    add_entries(source, scan.size() > BLCKSZ ? scan.batch() : pg::payload(pg::varlena_datum(scan.batch())), entries);
    if (entries.size() != expected)
        ereport(ERROR, errcode(pg::feed_corrupt), errmsg("change batch is corrupt: its changes are miscounted"),
                errhint("Call trickle.reset_group() to start the group again."));
}

} // namespace

void add_entries(Oid source, std::string_view bytes, pg::Vector<Entry> &entries) {
    for (core::BatchReader batch = feed::open_batch(bytes); !batch.at_end();) {
        core::Operation operation = pg::call_core([&] { return batch.read_operation(); });
        entries.push_back({source, operation, batch});
        pg::call_core([&] { batch.skip_rows(operation); });
    }
}

const RunReader::Buffer &RunReader::open(Oid source) {
    if (const Buffer *known = std::ranges::find(buffers_, source, &Buffer::source); known != buffers_.end())
        return *known;
    if (buffers_.size() == max_open_buffers)
        end();
    return *pg::in_context(context_, [&] {
        Buffer &buffer = buffers_.push_back({source, {}});
        for (Oid segment : feed::find_source(source).value_or(feed::Source{}).segments)
            if (std::optional<feed::SegmentScan> scan = feed::SegmentScan::begin(source, segment, {}, {}))
                buffer.segments.push_back(*scan);
        return &buffer;
    });
}

/// Calls `visit(changes so far)` for each batch of the run until there have been `changes`, and returns how many were.
template <class Visit>
int64 RunReader::each_batch(feed::SegmentScan &scan, core::Xid xid, uint64 run, int64 changes, Visit visit) {
    int64 found = 0;
    // What a scan allocates has to last as long as it does.
    if (changes > 0)
        pg::in_context(context_, [&] { scan.seek(xid, run); });
    for (; found < changes && pg::in_context(context_, [&] { return scan.next(); }); found += scan.changes())
        if (scan.changes() > 0)
            visit(found);
    return found;
}

/// The batches of one table in one segment are in order, so a page need not take the whole run apart.
std::optional<Stretch> RunReader::read_one_batch(core::Xid xid, const core::RunPlace &part, int64 skipped) {
    for (feed::SegmentScan &scan : open(part.source).segments) {
        Stretch stretch;
        int64 found = each_batch(scan, xid, part.run, part.changes, [&](int64 before) {
            if (before <= skipped && skipped < before + scan.changes()) {
                stretch.before = before;
                add_batch(part.source, scan, stretch.entries);
            }
        });
        if (found > 0)
            return found == part.changes ? std::optional(stretch) : std::nullopt;
    }
    return std::nullopt;
}

std::optional<Stretch> RunReader::read(core::Xid xid, std::span<const core::RunPlace> places, int64 skipped) {
    if (std::optional<Stretch> stretch = places.size() == 1 ? read_one_batch(xid, places[0], skipped) : std::nullopt)
        return stretch;
    pg::Vector<Entry> entries;
    for (const core::RunPlace &part : places) {
        int64 left = part.changes;
        for (feed::SegmentScan &scan : open(part.source).segments)
            left -= each_batch(scan, xid, part.run, left, [&](int64) { add_batch(part.source, scan, entries); });
        if (left != 0)
            return std::nullopt;
    }
    auto sequence = [](const Entry &entry) { return entry.batch.sequence(); };
    if (!std::ranges::is_sorted(entries, {}, sequence))
        std::ranges::sort(entries, {}, sequence);
    return Stretch{0, entries};
}

void RunReader::end() {
    for (const Buffer &buffer : buffers_)
        for (feed::SegmentScan &scan : buffer.segments)
            scan.end();
    buffers_ = {};
    MemoryContextReset(context_);
}

} // namespace trickle::relay
