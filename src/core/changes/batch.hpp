// The stored form of captured changes, in the machine's byte order:
//
//   batch  = BatchHeader, Column..., change...
//   change = ['#', varint sequence number], ['?', a Gap for each column of the old row and of the new],
//            ['=', a bitmap of the columns in which the new row is as the old one, and has a null in their place],
//            Operation, then the old row and the new row where the operation has them
//   row    = a bitmap of nulls, then each other value; one of variable length follows its varint size
//
// Version 1 has no '=', and no Column of length zero or with a negative number.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace trickle::core {

inline constexpr std::uint16_t batch_format_version = 2;

enum class Operation : char {
    Insert = 'I',
    Update = 'U',
    Delete = 'D',
    Truncate = 'T',
};

/// Why a value was not captured. The row has a null in its place.
enum class Gap : char { None, OldUnavailable, UnchangedToast, TooLarge };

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
    /// Negative for how the column with the opposite number looked when it was written, should its type be altered or
    /// dropped: as jsonb or a description of the type, or with a length of zero as a value of this built-in type.
    std::int16_t number;
    /// In bytes; negative if it varies. Zero for a column that was left out, which is always null.
    std::int16_t length;
    std::uint32_t type;
};

/// A value's bytes. Null has a null `data()`.
using Value = std::string_view;

std::size_t header_size(std::span<const Column> columns) noexcept;
void write_header(char *out, std::uint32_t layout_version, std::span<const Column> columns) noexcept;

inline constexpr std::size_t max_sequence_size = 11;
/// These return the end of what they wrote.
char *write_sequence(char *out, std::uint64_t sequence) noexcept;
char *write_gaps(char *out, std::span<const Gap> old_row, std::span<const Gap> new_row) noexcept;
char *write_unchanged(char *out, std::span<const bool> columns) noexcept;

/// As the data of a value, it has write_row() only leave room for that.
inline constexpr char value_to_come = 0;

/// What `write_row` writes.
std::size_t row_size(std::span<const Column> columns, std::span<const Value> values) noexcept;
/// Returns the end of what it wrote. `places` gets the start of the room for each value that is to come.
char *write_row(char *out, std::span<const Column> columns, std::span<const Value> values,
                char **places = nullptr) noexcept;

/// Sets the checksum of a finished batch.
void seal(std::span<char> batch) noexcept;

/// A batch that has been through a codec is stored as this, and then what the codec has made of it.
struct CodedHeader {
    /// These two are where a BatchHeader has them.
    std::uint64_t checksum;
    std::uint16_t format_version;
    std::uint16_t unused;
    std::uint32_t plain_size;
    /// A hash of its name.
    std::uint64_t codec;
};

inline constexpr std::uint16_t coded_format_version = 0x8001;

/// Writes the header, for which `stored` begins with room.
void seal_coded(std::span<char> stored, std::uint64_t codec, std::uint32_t plain_size) noexcept;
/// Empty for any other batch. Throws if its checksum is wrong.
std::optional<CodedHeader> read_coded_header(std::string_view stored);

/// Reads a batch in place. Every method throws if the bytes are not a sound batch.
class BatchReader {
  public:
    explicit BatchReader(std::string_view batch);

    std::size_t column_count() const noexcept { return columns_.size() / sizeof(Column); }
    Column column(std::size_t index) const noexcept;
    /// Equal for batches with the same columns.
    std::string_view layout() const noexcept { return columns_; }

    bool at_end() const noexcept { return rest_.empty(); }
    Operation read_operation();
    /// Of the change whose operation was read last: its place among its transaction's, or zero if that was not kept.
    std::uint64_t sequence() const noexcept { return sequence_; }
    /// Of the same change: those of the old row, then those of the new. Empty if it has none.
    std::span<const Gap> gaps() const noexcept { return gaps_; }
    /// Fills `column_count()` values.
    void read_row(Value *values);
    void skip_rows(Operation operation);

  private:
    std::string_view take(std::size_t size);
    std::uint64_t take_varint();
    template <class Visit>
    void take_row(Visit visit);

    std::string_view columns_;
    std::string_view rest_;
    std::uint64_t sequence_ = 0;
    std::span<const Gap> gaps_;
    /// Of the change at hand: its bitmap, if it has one, and its old row, once that has been read.
    std::string_view unchanged_;
    std::string_view old_row_;
};

} // namespace trickle::core
