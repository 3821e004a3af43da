#include "core/batch.hpp"

#include "core/error.hpp"
#include "core/hash.hpp"

#include <algorithm>
#include <cstring>

namespace trickle::core {

namespace {

constexpr std::size_t max_varint_size = 5;

std::size_t bitmap_size(std::size_t columns) {
    return (columns + 7) / 8;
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

std::size_t row_size_bound(std::span<const Value> values) noexcept {
    std::size_t size = bitmap_size(values.size());
    for (Value value : values)
        size += max_varint_size + value.size();
    return size;
}

char *write_row(char *out, std::span<const Column> columns, std::span<const Value> values) noexcept {
    auto *nulls = reinterpret_cast<unsigned char *>(out);
    out = std::fill_n(out, bitmap_size(columns.size()), 0);
    for (std::size_t i = 0; i < columns.size(); i++) {
        if (values[i].data() == nullptr) {
            nulls[i / 8] |= 1U << (i % 8);
            continue;
        }
        if (columns[i].length < 0) {
            std::size_t size = values[i].size();
            for (; size >= 0x80; size >>= 7)
                *out++ = static_cast<char>(size | 0x80);
            *out++ = static_cast<char>(size);
        }
        out = std::copy(values[i].begin(), values[i].end(), out);
    }
    return out;
}

void seal(std::span<char> batch) noexcept {
    std::uint64_t checksum = checksum_of({batch.data(), batch.size()});
    std::memcpy(batch.data(), &checksum, sizeof checksum);
}

BatchReader::BatchReader(std::string_view batch) : rest_(batch) {
    BatchHeader header;
    std::memcpy(&header, take(sizeof header).data(), sizeof header);
    if (header.checksum != checksum_of(batch))
        corrupt("wrong checksum");
    if (header.format_version != batch_format_version)
        corrupt("unknown format version");
    columns_ = take(header.column_count * sizeof(Column));
}

Column BatchReader::column(std::size_t index) const noexcept {
    Column column;
    std::memcpy(&column, columns_.data() + index * sizeof column, sizeof column);
    return column;
}

Operation BatchReader::read_operation() {
    auto operation = static_cast<Operation>(take(1)[0]);
    switch (operation) {
    case Operation::Insert:
    case Operation::Update:
    case Operation::Delete:
    case Operation::Truncate:
    case Operation::Oversized:
    case Operation::Incomplete:
        return operation;
    }
    corrupt("unknown operation");
}

void BatchReader::read_row(Value *values) {
    std::string_view nulls = take(bitmap_size(column_count()));
    for (std::size_t i = 0; i < column_count(); i++) {
        std::int16_t length = column(i).length;
        if ((static_cast<unsigned char>(nulls[i / 8]) >> (i % 8)) & 1U)
            values[i] = {};
        else
            values[i] = take(length < 0 ? take_varint() : length);
    }
}

std::string_view BatchReader::take(std::size_t size) {
    if (size > rest_.size())
        corrupt("it ends early");
    std::string_view taken(rest_.data(), size);
    rest_.remove_prefix(size);
    return taken;
}

std::size_t BatchReader::take_varint() {
    std::size_t number = 0;
    for (std::size_t i = 0; i < max_varint_size; i++) {
        auto byte = static_cast<unsigned char>(take(1)[0]);
        number |= static_cast<std::size_t>(byte & 0x7f) << (7 * i);
        if (byte < 0x80)
            return number;
    }
    corrupt("bad value size");
}

} // namespace trickle::core
