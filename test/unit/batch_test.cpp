#include "core/changes/batch.hpp"

#include "core/hash.hpp"
#include "support.hpp"

#include <optional>
#include <random>

namespace trickle::core {
namespace {

using Row = std::vector<std::optional<std::string>>;
struct Change {
    Operation operation;
    std::vector<Row> rows;
    bool operator==(const Change &) const = default;
};

std::string write(const std::vector<Column> &columns, const std::vector<Change> &changes) {
    std::string batch(header_size(columns), '\0');
    write_header(batch.data(), 1, columns);
    for (const Change &change : changes) {
        batch += static_cast<char>(change.operation);
        for (const Row &row : change.rows) {
            std::vector<Value> values;
            for (const std::optional<std::string> &value : row)
                values.push_back(value ? Value(*value) : Value());
            std::vector<char> room(row_size(columns, values));
            batch.append(room.data(), write_row(room.data(), columns, values));
        }
    }
    seal(batch);
    return batch;
}

std::vector<Change> read(const std::string &batch) {
    // With no slack behind the bytes, the sanitizer catches a read past them.
    std::vector<char> exact(batch.begin(), batch.end());
    BatchReader reader({exact.data(), exact.size()});
    std::vector<Change> changes;
    std::vector<Value> values(reader.column_count());
    while (!reader.at_end()) {
        Change &change = changes.emplace_back(Change{reader.read_operation(), {}});
        for (int left = has_old_row(change.operation) + has_new_row(change.operation); left > 0; left--) {
            reader.read_row(values.data());
            Row &row = change.rows.emplace_back();
            for (Value value : values)
                row.push_back(value.data() ? std::optional<std::string>(value) : std::nullopt);
        }
    }
    return changes;
}

std::string failure_of(const std::string &batch) {
    return sqlstate_of([&] { read(batch); });
}

std::string resealed(std::string batch) {
    seal(batch);
    return batch;
}

const std::vector<Column> columns = {{1, 4, 23}, {3, -1, 25}};
const std::vector<Change> changes = {{Operation::Insert, {{"abcd", "text"}}},
                                     {Operation::Update, {{"abcd", std::nullopt}, {std::nullopt, ""}}},
                                     {Operation::Truncate, {}},
                                     {Operation::Delete, {{"efgh", "last"}}}};

TEST(Batch, KeepsEveryOperationAndTellsNullFromEmpty) {
    EXPECT_EQ(read(write(columns, changes)), changes);
}

TEST(Batch, KeepsTheSequenceNumberAndGapsOfOneChangeOnly) {
    const std::vector<Gap> old_gaps = {Gap::None, Gap::OldUnavailable}, new_gaps = {Gap::TooLarge, Gap::None};
    char prefix[32];
    std::string batch = write(columns, changes);
    batch.insert(header_size(columns), {prefix, write_gaps(write_sequence(prefix, UINT64_MAX), old_gaps, new_gaps)});
    seal(batch);
    EXPECT_EQ(read(batch), changes);

    BatchReader reader(batch);
    reader.skip_rows(reader.read_operation());
    EXPECT_EQ(reader.sequence(), UINT64_MAX);
    EXPECT_EQ(std::vector(reader.gaps().begin(), reader.gaps().end()),
              std::vector({Gap::None, Gap::OldUnavailable, Gap::TooLarge, Gap::None}));
    EXPECT_EQ(reader.read_operation(), Operation::Update);
    EXPECT_EQ(reader.sequence(), 0);
    EXPECT_TRUE(reader.gaps().empty());
}

TEST(Batch, TakesAnUnchangedValueFromTheOldRow) {
    const bool unchanged[] = {false, true};
    char prefix[8];
    std::string batch = write(columns, {{Operation::Update, {{"abcd", "same"}, {"efgh", std::nullopt}}}, changes[1]});
    batch.insert(header_size(columns), {prefix, write_unchanged(prefix, unchanged)});
    EXPECT_EQ(read(resealed(batch)),
              std::vector<Change>({{Operation::Update, {{"abcd", "same"}, {"efgh", "same"}}}, changes[1]}));
}

TEST(Batch, ReadsEarlierFormatsOnly) {
    auto in_format = [](int version) {
        std::string batch = write(columns, changes);
        auto number = static_cast<std::uint16_t>(version);
        batch.replace(offsetof(BatchHeader, format_version), sizeof number, bytes_of(number));
        return resealed(batch);
    };
    EXPECT_EQ(read(in_format(1)), changes);
    EXPECT_NE(failure_of(in_format(batch_format_version + 1)), "");
}

TEST(Batch, DescribesItsColumns) {
    std::string batch = write(columns, {});
    BatchReader reader(batch);
    ASSERT_EQ(reader.column_count(), 2U);
    EXPECT_EQ(bytes_of(reader.column(1)), bytes_of(columns[1]));
    EXPECT_TRUE(reader.at_end());
}

TEST(Batch, KeepsValuesAtEachBoundaryOfTheSizeEncoding) {
    for (std::size_t size : {127, 128, 16383, 16384, 2097151, 2097152}) {
        std::vector<Change> one = {{Operation::Insert, {{"abcd", std::string(size, '\xff')}}}};
        EXPECT_TRUE(read(write(columns, one)) == one) << size;
    }
}

TEST(Batch, KeepsNullsAtEachWidthOfTheBitmap) {
    for (std::size_t count : {0, 1, 7, 8, 9, 16, 17, 1600}) {
        Row row(count);
        for (std::size_t i = 1; i < count; i += 3)
            row[i] = "x";
        std::vector<Change> one = {{Operation::Update, {row, Row(count)}}};
        EXPECT_TRUE(read(write(std::vector<Column>(count, {1, 1, 18}), one)) == one) << count;
    }
}

TEST(Batch, AnyFlippedBitOrCutIsFoundBeforeDecoding) {
    const std::string sound = write(columns, changes);
    auto open = [](const std::string &batch) { return sqlstate_of([&] { BatchReader{batch}.at_end(); }); };
    for (std::size_t bit = 0; bit < sound.size() * 8; bit++) {
        std::string damaged = sound;
        damaged[bit / 8] ^= static_cast<char>(1 << bit % 8);
        EXPECT_EQ(open(damaged), "TK002") << bit;
        EXPECT_EQ(open(sound.substr(0, bit / 8)), "TK002") << bit;
    }
}

TEST(Batch, NonsenseUnderARightChecksumIsCorrupt) {
    const std::string empty = write(columns, {});
    std::string future = empty;
    future[offsetof(BatchHeader, format_version)]++;
    EXPECT_EQ(failure_of(resealed(future)), "TK002");
    for (const char *tail : {"?", "I", "I\x01\x05xyz", "I\x01\xff\xff\xff\xff\xff\x01", "U\x03"})
        EXPECT_EQ(failure_of(resealed(empty + tail)), "TK002") << tail;
}

TEST(Batch, RandomDamageUnderARightChecksumNeverReadsOutOfBounds) {
    std::mt19937 dice(1);
    for (int round = 0; round < 3000; round++) {
        std::string batch = write(columns, changes);
        for (int i = 0; i < 3; i++)
            batch[dice() % batch.size()] = static_cast<char>(dice());
        EXPECT_THAT(failure_of(resealed(batch)), testing::AnyOf("", "TK002"));
    }
}

} // namespace
} // namespace trickle::core
