#include "core/changes/batch.hpp"

#include "core/error.hpp"
#include "core/hash.hpp"

#include <algorithm>
#include <bit>
#include <utility>
#include <cstring>

namespace trickle::core {

namespace {

constexpr std::size_t max_varint_size = max_sequence_size - 1;
constexpr char sequence_tag = '#', gaps_tag = '?', unchanged_tag = '=';

char *write_varint(char *out, std::uint64_t number) {
    for (; number >= 0x80; number >>= 7)
        *out++ = static_cast<char>(number | 0x80);
    *out++ = static_cast<char>(number);
    return out;
}

std::size_t bitmap_size(std::size_t columns) {
    return (columns + 7) / 8;
}

bool has_bit(std::string_view bitmap, std::size_t index) {
    return (static_cast<unsigned char>(bitmap[index / 8]) >> (index % 8)) & 1U;
}

std::uint64_t checksum_of(std::string_view batch) {
    return hash_bytes(batch.substr(sizeof(BatchHeader::checksum)));
}

[[noreturn]] void corrupt(const char *problem) {
    throw Error("TK002", std::string("change batch is corrupt: ") + problem,
                "Call trickle.repair_stream_table() to rebuild the stream table.");
}

} // namespace

std::size_t header_size(std::span<const Column> columns) noexcept {
    return sizeof(BatchHeader) + columns.size_bytes();
}

void write_header(char *out, std::uint32_t layout_version, std::span<const Column> columns) noexcept {
    BatchHeader header{0, batch_format_version, static_cast<std::uint16_t>(columns.size()), layout_version};
    std::memcpy(out, &header, sizeof header);
    std::copy_n(reinterpret_cast<const char *>(columns.data()), columns.size_bytes(), out + sizeof header);
}

char *write_sequence(char *out, std::uint64_t sequence) noexcept {
    *out++ = sequence_tag;
    return write_varint(out, sequence);
}

char *write_gaps(char *out, std::span<const Gap> old_row, std::span<const Gap> new_row) noexcept {
    *out++ = gaps_tag;
    for (std::span<const Gap> row : {old_row, new_row})
        out = std::transform(row.begin(), row.end(), out, [](Gap gap) { return static_cast<char>(gap); });
    return out;
}

char *write_unchanged(char *out, std::span<const bool> columns) noexcept {
    *out++ = unchanged_tag;
    auto *bitmap = reinterpret_cast<unsigned char *>(out);
    out = std::fill_n(out, bitmap_size(columns.size()), 0);
    for (std::size_t i = 0; i < columns.size(); i++)
        bitmap[i / 8] |= static_cast<unsigned>(columns[i]) << (i % 8);
    return out;
}

std::size_t row_size(std::span<const Column> columns, std::span<const Value> values) noexcept {
    std::size_t size = bitmap_size(columns.size());
    for (std::size_t i = 0; i < columns.size(); i++)
        if (values[i].data() != nullptr)
            size += values[i].size() + (columns[i].length < 0 ? (std::bit_width(values[i].size() | 1U) + 6) / 7 : 0);
    return size;
}

char *write_row(char *out, std::span<const Column> columns, std::span<const Value> values, char **places) noexcept {
    auto *nulls = reinterpret_cast<unsigned char *>(out);
    out = std::fill_n(out, bitmap_size(columns.size()), 0);
    for (std::size_t i = 0; i < columns.size(); i++) {
        if (values[i].data() == nullptr) {
            nulls[i / 8] |= 1U << (i % 8);
            continue;
        }
        if (columns[i].length < 0)
            out = write_varint(out, values[i].size());
        if (values[i].data() == &value_to_come)
            places[i] = out;
        else
            std::copy(values[i].begin(), values[i].end(), out);
        out += values[i].size();
    }
    return out;
}

void seal(std::span<char> batch) noexcept {
    std::uint64_t checksum = checksum_of({batch.data(), batch.size()});
    std::memcpy(batch.data(), &checksum, sizeof checksum);
}

void seal_coded(std::span<char> stored, std::uint64_t codec, std::uint32_t plain_size) noexcept {
    CodedHeader header{0, coded_format_version, 0, plain_size, codec};
    std::memcpy(stored.data(), &header, sizeof header);
    seal(stored);
}

std::optional<CodedHeader> read_coded_header(std::string_view stored) {
    CodedHeader header{};
    if (stored.size() >= sizeof header)
        std::memcpy(&header, stored.data(), sizeof header);
    if (header.format_version != coded_format_version)
        return std::nullopt;
    if (header.checksum != checksum_of(stored))
        corrupt("its checksum is wrong");
    return header;
}

BatchReader::BatchReader(std::string_view batch) : rest_(batch) {
    BatchHeader header;
    std::memcpy(&header, take(sizeof header).data(), sizeof header);
    if (header.checksum != checksum_of(batch))
        corrupt("wrong checksum");
    if (header.format_version < 1 || header.format_version > batch_format_version)
        corrupt("unknown format version");
    columns_ = take(header.column_count * sizeof(Column));
}

Column BatchReader::column(std::size_t index) const noexcept {
    Column column;
    std::memcpy(&column, columns_.data() + index * sizeof column, sizeof column);
    return column;
}

Operation BatchReader::read_operation() {
    auto takes = [&](char tag) { return rest_.starts_with(tag) && !take(1).empty(); };
    sequence_ = takes(sequence_tag) ? take_varint() : 0;
    std::string_view gaps = takes(gaps_tag) ? take(2 * column_count()) : std::string_view();
    gaps_ = {reinterpret_cast<const Gap *>(gaps.data()), gaps.size()};
    if (std::ranges::any_of(gaps_, [](Gap gap) { return gap < Gap::None || gap > Gap::TooLarge; }))
        corrupt("unknown kind of gap");
    unchanged_ = takes(unchanged_tag) ? take(bitmap_size(column_count())) : std::string_view();
    old_row_ = {};

    auto operation = static_cast<Operation>(take(1)[0]);
    switch (operation) {
    case Operation::Insert:
    case Operation::Update:
    case Operation::Delete:
    case Operation::Truncate:
        return operation;
    }
    corrupt("unknown operation");
}

template <class Visit>
void BatchReader::take_row(Visit visit) {
    std::string_view nulls = take(bitmap_size(column_count()));
    for (std::size_t i = 0; i < column_count(); i++) {
        std::int16_t length = column(i).length;
        visit(i, has_bit(nulls, i) ? Value() : take(length < 0 ? take_varint() : length));
    }
}

void BatchReader::read_row(Value *values) {
    auto store = [&](std::size_t index, Value value) { values[index] = value; };
    if (unchanged_.empty() || old_row_.data() == nullptr) {
        old_row_ = rest_;
        return take_row(store);
    }
    std::string_view new_row = std::exchange(rest_, old_row_);
    take_row(store);
    rest_ = new_row;
    take_row([&](std::size_t index, Value value) {
        if (!has_bit(unchanged_, index))
            store(index, value);
    });
}

void BatchReader::skip_rows(Operation operation) {
    for (int rows = has_old_row(operation) + has_new_row(operation); rows > 0; rows--)
        take_row([](std::size_t, Value) {});
}

std::string_view BatchReader::take(std::size_t size) {
    if (size > rest_.size())
        corrupt("it ends early");
    std::string_view taken(rest_.data(), size);
    rest_.remove_prefix(size);
    return taken;
}

std::uint64_t BatchReader::take_varint() {
    std::uint64_t number = 0;
    for (std::size_t i = 0; i < max_varint_size; i++) {
        auto byte = static_cast<unsigned char>(take(1)[0]);
        number |= static_cast<std::uint64_t>(byte & 0x7f) << (7 * i);
        if (byte < 0x80)
            return number;
    }
    corrupt("bad value size");
}

} // namespace trickle::core
