// An entry is the target's number, the id, a zero byte, the side, the digest, and then texts: the key, and the document
// or each value. A text is its size, or all ones for null, then its bytes and a zero byte.
#include "sync/pipeline/ledger.hpp"

#include "core/hash.hpp"

namespace trickle::sync {

namespace {

constexpr uint32 null_size = PG_UINT32_MAX;
constexpr int memory_kilobytes = 32 * 1024;

void append_text(StringInfo out, TrickleText text) {
    pg::append(out, core::bytes_of(text.data ? static_cast<uint32>(text.size) : null_size));
    if (text.data) {
        pg::append(out, view(text));
        appendStringInfoChar(out, '\0');
    }
}

template <class Number>
Number take_number(std::string_view &rest) {
    Number number;
    memcpy(&number, rest.data(), sizeof number);
    rest.remove_prefix(sizeof number);
    return number;
}

TrickleText take_text(std::string_view &rest) {
    auto size = take_number<uint32>(rest);
    return size == null_size ? TrickleText{} : TrickleText{std::exchange(rest, rest.substr(size + 1)).data(), size};
}

/// The target's number and the id.
std::string_view name_in(std::string_view entry) {
    return entry.substr(0, entry.find('\0', sizeof(uint32)));
}

} // namespace

Ledger::Ledger(const Targets &targets, uint32 format)
    : targets_(targets), format_(format),
      sort_(tuplesort_begin_datum(BYTEAOID, lookup_type_cache(BYTEAOID, TYPECACHE_LT_OPR)->lt_opr, InvalidOid, false,
                                  memory_kilobytes, nullptr, TUPLESORT_RANDOMACCESS)) {}

uint64 Ledger::digest_of(const TrickleRecord &record) const {
    core::Digest digest;
    auto add = [&](TrickleText text) { text.data ? (digest.add(1), digest.add(view(text))) : digest.add(uint64{0}); };
    if (format_ == TRICKLE_FORMAT_JSON)
        add(record.document);
    else if (record.values)
        std::for_each_n(record.values, targets_.all[static_cast<int>(record.target)].columns.size(), add);
    return digest.value() | 1;
}

void Ledger::put(Side side, const TrickleRecord &record, uint64 digest, bool keeps_row) {
    const Target &target = targets_.all[static_cast<int>(record.target)];
    resetStringInfo(bytes_);
    appendStringInfoSpaces(bytes_, VARHDRSZ);
    pg::append(bytes_, core::bytes_of(record.target));
    pg::append(bytes_, view(record.id));
    appendStringInfoChar(bytes_, '\0');
    appendStringInfoChar(bytes_, side);
    pg::append(bytes_, core::bytes_of(digest));
    append_text(bytes_, record.key);
    if (format_ == TRICKLE_FORMAT_JSON)
        append_text(bytes_, keeps_row ? record.document : TrickleText{});
    for (int i = 0; format_ != TRICKLE_FORMAT_JSON && i < target.columns.size(); i++)
        append_text(bytes_, record.values && (keeps_row || target.key.contains(i)) ? record.values[i] : TrickleText{});
    SET_VARSIZE(bytes_->data, bytes_->len);
    tuplesort_putdatum(sort_, PointerGetDatum(bytes_->data), false);
}

void Ledger::add(Side side, const TrickleRecord &record, bool keeps_row) {
    put(side, record, digest_of(record), keeps_row);
}

void Ledger::add_unmappable(const TrickleRecord &record) {
    put(source, record, unmappable, false);
}

TrickleText Ledger::add_found(uint32 target, TrickleRecord record) {
    CHECK_FOR_INTERRUPTS();
    MemoryContextReset(row_context_);
    return pg::in_context(row_context_, [&] {
        if (!record.id.data && record.values) {
            id_.begin();
            for (int column : targets_.all[static_cast<int>(target)].key)
                id_.add(record.values[column]);
            std::string_view made = id_.finish();
            record.id = {made.data(), made.size()};
        }
        record.target = target;
        record.key = {};
        // No key of ours has a zero byte, and an entry's id ends in one.
        if (!record.id.data || memchr(record.id.data, 0, record.id.size))
            return TrickleText{};
        add(destination, record, false);
        return record.id;
    });
}

void Ledger::add_destination(Link &link, const Target &target) {
    uint32 index = targets_.index_of(&target);
    link.scan(index, [&](const TrickleRecord &row) { add_found(index, row); });
}

void Ledger::advance() {
    Datum entry;
    resetStringInfo(bytes_);
    if (pg::next_sorted(sort_, entry))
        pg::append(bytes_, pg::payload(entry));
}

void Ledger::rewind() {
    std::exchange(is_sorted_, true) ? tuplesort_rescan(sort_) : tuplesort_performsort(sort_);
    advance();
}

Ledger::Line::Entry Ledger::entry_from(std::string_view bytes) const {
    std::string_view name = name_in(bytes), rest = bytes.substr(name.size() + 2);
    Line::Entry entry{take_number<uint64>(rest), {.target = take_number<uint32>(name)}};
    TrickleRecord &record = entry.record;
    record.id = {name.data(), name.size()};
    record.key = take_text(rest);
    if (format_ == TRICKLE_FORMAT_JSON)
        return record.document = take_text(rest), entry;
    int count = targets_.all[static_cast<int>(record.target)].columns.size();
    auto *values = pg::make_array<TrickleText>(count);
    std::generate_n(values, count, [&] { return take_text(rest); });
    record.values = values;
    return entry;
}

std::optional<Ledger::Line> Ledger::next() {
    std::optional<Line> line;
    for (std::string_view name; bytes_->len > 0; advance()) {
        std::string_view bytes(bytes_->data, bytes_->len);
        if (line && name_in(bytes) != name)
            break;
        bytes = pg::payload(pg::varlena_datum(bytes));
        name = name_in(bytes);
        if (!line)
            line.emplace();
        if (char side = bytes[name.size() + 1]; side == pending)
            line->is_pending = true;
        else
            (side == source ? line->source : line->destination) = entry_from(bytes);
    }
    return line;
}

} // namespace trickle::sync
