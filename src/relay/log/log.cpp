#include "relay/log/log.hpp"

#include "core/hash.hpp"
#include "pg/fence.hpp"
#include "relay/control.hpp"
#include "feed/identity.hpp"
#include "relay/schemas/shape.hpp"
#include "relay/log/epochs.hpp"

namespace trickle::relay {

namespace {

const ControlTable<Envelope> envelopes("envelope", [](Envelope &row, pg::Columns &column) {
    column("stream", row.stream);
    column("last_position", row.last);
    column("first_position", row.first);
    column("epoch", row.epoch);
    column("ordered_at", row.ordered_at, TIMESTAMPTZOID);
    column("changes_before", row.changes_before);
    column("bytes_before", row.bytes_before);
    column("frontier", row.frontier);
    column("transactions", row.sealed, BYTEAOID);
});
/// Two fit in a page.
constexpr Size usual_size = 3800;

uint64 address_of(Oid stream, int64 first, int64 last, int64 epoch) {
    core::Digest address;
    for (int64 number : {int64{stream}, first, last, epoch})
        address.add(number);
    return address.value();
}

} // namespace

std::span<const core::Transaction> Envelope::open() const {
    std::string_view bytes = pg::payload(sealed);
    core::Memory &memory = pg::arena();
    return pg::call_core([&] { return core::open_envelope(bytes, address_of(stream, first, last, epoch), memory); });
}

std::optional<Envelope> find_envelope(Oid stream, int64 position) {
    std::optional<Envelope> found = envelopes.at_least({stream, position});
    return found && found->first <= position ? found : std::nullopt;
}

std::optional<TimestampTz> remove_envelopes(Oid stream, int64 after, int64 through) {
    std::optional<TimestampTz> latest;
    MemoryContext scratch = pg::make_context("trickle envelope");
    pg::in_context(scratch, [&] {
        for (std::optional<Envelope> next; (next = envelopes.at_least({stream, after + 1})) && next->last <= through;
             MemoryContextReset(scratch)) {
            envelopes.remove({stream, after = next->last});
            latest = next->ordered_at;
        }
    });
    MemoryContextDelete(scratch);
    return latest;
}

std::optional<core::Frontier> frontier_after(Oid stream, int64 position) {
    // The cursor first: it is right for the head, and for any that has been given out since.
    std::optional<core::Frontier> cursor = feed::find_cursor(stream);
    Progress progress = get_progress(stream);
    while (position >= progress.retained_after && gap_after(progress, position) == position + 1)
        position++;
    if (position >= progress.head)
        return cursor;
    std::optional<Envelope> envelope = find_envelope(stream, position + 1);
    return envelope ? std::optional(envelope->frontier) : std::nullopt;
}

int64 gap_after(const Progress &progress, int64 position) {
    if (position >= progress.restarted_at)
        return PG_INT64_MAX;
    // A schema version begins at each.
    for (std::optional<SchemaVersion> version = schema_version_after(progress.stream, position);
         version && version->position < progress.restarted_at;
         version = schema_version_after(progress.stream, version->position))
        if (!find_envelope(progress.stream, version->position))
            return version->position;
    return progress.restarted_at;
}

LogWriter::LogWriter(Progress &progress, const core::Frontier &frontier)
    : progress_(progress), before_(progress), frontier_(feed::frontier_from(feed::frontier_datum(frontier))),
      context_(pg::make_context("trickle envelope")) {}

void LogWriter::append(const core::Transaction &transaction) {
    if (!std::exchange(has_begun_, true) && has_moved(progress_))
        begin_epoch(progress_);
    if (size_ + transaction.stored_size() > usual_size)
        finish();
    pg::in_context(context_, [&] {
        auto *places = pg::make_array<core::RunPlace>(transaction.places.size());
        std::ranges::copy(transaction.places, places);
        transactions_.push_back({transaction.head, {places, transaction.places.size()}});
    });
    size_ += transaction.stored_size();
    progress_.head++;
    progress_.changes += transaction.changes();
    progress_.bytes += transaction.head.bytes;
    progress_.commit_lsn = std::max(progress_.commit_lsn, transaction.head.commit_lsn);
}

int64 LogWriter::append_empty() {
    append({{0, progress_.commit_lsn + 1, GetCurrentTimestamp(), 0}, {}});
    return progress_.head;
}

void LogWriter::finish() {
    if (transactions_.empty())
        return;
    pg::in_context(context_, [&] {
        int64 first = before_.head + 1;
        uint64 address = address_of(progress_.stream, first, progress_.head, progress_.epoch);
        core::Memory &memory = pg::arena();
        std::string_view sealed =
            pg::call_core([&] { return core::seal_envelope(transactions_.span(), address, memory); });
        envelopes.insert({progress_.stream, first, progress_.head, progress_.epoch, GetCurrentTimestamp(),
                          before_.changes, before_.bytes, frontier_, pg::varlena_datum(sealed)});
    });
    MemoryContextReset(context_);
    transactions_ = {};
    size_ = 0;
    before_ = progress_;
}

} // namespace trickle::relay
