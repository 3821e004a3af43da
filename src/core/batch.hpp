// The stored form of captured changes, in the machine's byte order:
//
//   batch  = BatchHeader, Column..., change...
//   change = Operation, then the old row and the new row where the operation has them
//   row    = a bitmap of nulls, then each other value; one of variable length follows its varint size
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace trickle::core {

inline constexpr std::uint16_t batch_format_version = 1;

enum class Operation : char {
    Insert = 'I',
    Update = 'U',
    Delete = 'D',
    Truncate = 'T',
    /// A row changed but was too large to store.
    Oversized = 'O',
    /// A row changed, and the WAL does not say all of how.
    Incomplete = 'N',
};

constexpr bool has_old_row(Operation operation) {
    return operation == Operation::Update || operation == Operation::Delete;
}
constexpr bool has_new_row(Operation operation) {
    return operation == Operation::Update || operation == Operation::Insert;
}

struct BatchHeader {
    /// Of all the bytes that follow it.
    std::uint64_t checksum;
    std::uint16_t format_version;
    std::uint16_t column_count;
    std::uint32_t layout_version;
};

struct Column {
    std::int16_t number;
    /// In bytes; negative if it varies.
    std::int16_t length;
    std::uint32_t type;
};

/// A value's bytes. Null has a null `data()`.
using Value = std::string_view;

std::size_t header_size(std::span<const Column> columns) noexcept;
void write_header(char *out, std::uint32_t layout_version, std::span<const Column> columns) noexcept;

/// At least as many bytes as `write_row` writes.
std::size_t row_size_bound(std::span<const Value> values) noexcept;
/// Returns the end of what it wrote.
char *write_row(char *out, std::span<const Column> columns, std::span<const Value> values) noexcept;

/// Sets the checksum of a finished batch.
void seal(std::span<char> batch) noexcept;

/// Reads a batch in place. Every method throws if the bytes are not a sound batch.
class BatchReader {
  public:
    explicit BatchReader(std::string_view batch);

    std::size_t column_count() const noexcept { return columns_.size() / sizeof(Column); }
    Column column(std::size_t index) const noexcept;

    bool at_end() const noexcept { return rest_.empty(); }
    Operation read_operation();
    /// Fills `column_count()` values.
    void read_row(Value *values);

  private:
    std::string_view take(std::size_t size);
    std::size_t take_varint();

    std::string_view columns_;
    std::string_view rest_;
};

} // namespace trickle::core
