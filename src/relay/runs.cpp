#include "relay/runs.hpp"

#include "pg/fence.hpp"

namespace trickle::relay {

namespace {

/// Each keeps a few pages pinned.
constexpr int max_open_buffers = 16;

} // namespace

void add_entries(Oid source, std::string_view bytes, pg::Vector<Entry> &entries) {
    for (core::BatchReader batch = pg::call_core([&] { return core::BatchReader(bytes); }); !batch.at_end();) {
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
            if (std::optional<feed::SegmentScan> scan = feed::SegmentScan::begin(segment, {}, {}))
                buffer.segments.push_back(*scan);
        return &buffer;
    });
}

std::optional<pg::Vector<Entry>> RunReader::read(core::Xid xid, std::span<const core::Part> parts) {
    pg::Vector<Entry> entries;
    for (const core::Part &part : parts) {
        int64 expected = int64{entries.size()} + part.changes;
        for (feed::SegmentScan &scan : open(part.source).segments) {
            // What a scan allocates has to last as long as it does.
            if (entries.size() < expected)
                pg::in_context(context_, [&] { scan.seek(xid, part.run); });
            while (entries.size() < expected && pg::in_context(context_, [&] { return scan.next(); }))
                if (scan.changes() > 0)
                    add_entries(part.source, pg::payload(pg::varlena_datum(scan.batch())), entries);
        }
        if (entries.size() != expected)
            return std::nullopt;
    }
    auto sequence = [](const Entry &entry) { return entry.batch.sequence(); };
    if (!std::ranges::is_sorted(entries, {}, sequence))
        std::ranges::sort(entries, {}, sequence);
    return entries;
}

void RunReader::end() {
    for (const Buffer &buffer : buffers_)
        for (feed::SegmentScan &scan : buffer.segments)
            scan.end();
    buffers_.truncate(0);
}

} // namespace trickle::relay
