// Whatever bytes it is given, the batch reader throws TK002 or yields values that lie within them.
// --gtest_random_seed picks other inputs.
#include "core/changes/batch.hpp"

#include "support.hpp"

#include <map>
#include <random>

namespace trickle::core {
namespace {

constexpr int rounds = 3000;

class BatchFuzz : public testing::Test {
  protected:
    std::size_t below(std::size_t bound) { return dice_() % bound; }

    /// Often bytes that mean something to the reader, so that it gets far.
    std::string noise(std::size_t size) {
        constexpr std::string_view telling("IUDT#?=\x00\x01\x7f\x80\xff", 12);
        std::string bytes(size, '\0');
        for (char &byte : bytes)
            byte = below(2) ? telling[below(telling.size())] : static_cast<char>(dice_());
        return bytes;
    }

    std::vector<Column> any_columns() {
        constexpr std::int16_t lengths[] = {-2, -1, -1, 1, 4, 8, 64};
        std::vector<Column> columns(below(12));
        for (Column &column : columns)
            column = {1, lengths[below(std::size(lengths))], 0};
        return columns;
    }

    static std::string header(const std::vector<Column> &columns) {
        std::string bytes(header_size(columns), '\0');
        write_header(bytes.data(), 1, columns);
        return bytes;
    }

    std::string row(const std::vector<Column> &columns) {
        static const std::string filler(200, 'I');
        std::vector<Value> values;
        values.reserve(columns.size());
        for (const Column &column : columns)
            values.push_back(below(4) ? Value(filler.data(), column.length < 0 ? below(filler.size()) : column.length)
                                      : Value());
        std::vector<char> room(row_size(columns, values));
        return {room.data(), write_row(room.data(), columns, values)};
    }

    std::string sound_batch() {
        std::vector<Column> columns = any_columns();
        std::string batch = header(columns);
        for (std::size_t left = below(5); left > 0; left--) {
            auto operation = static_cast<Operation>("IUDT"[below(4)]);
            batch += static_cast<char>(operation);
            for (int rows = has_old_row(operation) + has_new_row(operation); rows > 0; rows--)
                batch += row(columns);
        }
        return sealed(batch);
    }

    std::string mutated(std::string batch) {
        for (std::size_t left = 1 + below(3); left > 0 && !batch.empty(); left--) {
            std::size_t at = below(batch.size()), size = 1 + below(8);
            switch (below(6)) {
            case 0:
                batch[at] = static_cast<char>(batch[at] ^ (1 << below(8)));
                break;
            case 1:
                batch.replace(at, size, noise(size));
                break;
            case 2:
                batch.insert(at, noise(size));
                break;
            case 3:
                batch.insert(at, size, '\xff');
                break;
            case 4:
                batch.erase(at, size);
                break;
            default:
                batch.resize(at);
            }
        }
        return batch;
    }

    static std::string sealed(std::string batch) {
        if (batch.size() >= sizeof(BatchHeader::checksum))
            seal(batch);
        return batch;
    }

    /// Returns what is wrong with the batch; empty if nothing is.
    static std::string read(const std::string &batch) {
        // With no slack behind the bytes, the sanitizer catches a read past them.
        std::vector<char> exact(batch.begin(), batch.end());
        try {
            BatchReader reader({exact.data(), exact.size()});
            std::vector<Value> values(reader.column_count());
            for (const char *read_to = exact.data(); !reader.at_end();) {
                Operation operation = reader.read_operation();
                for (int rows = has_old_row(operation) + has_new_row(operation); rows > 0; rows--) {
                    reader.read_row(values.data());
                    for (Value value : values) {
                        if (value.data() == nullptr)
                            continue;
                        EXPECT_TRUE(value.data() >= read_to && value.end() <= exact.data() + exact.size());
                        read_to = value.end();
                    }
                }
            }
        } catch (const Error &error) {
            EXPECT_EQ(std::string_view(error.sqlstate()), "TK002");
            std::string message = error.what();
            return message.substr(message.find(": ") + 2);
        }
        return "";
    }

  private:
    std::mt19937 dice_{static_cast<unsigned>(GTEST_FLAG_GET(random_seed))};
};

TEST_F(BatchFuzz, SoundBatchesAreReadAndAnyDamageIsFound) {
    for (int round = 0; round < rounds && !HasFailure(); round++) {
        std::string sound = sound_batch(), damaged = mutated(sound);
        EXPECT_EQ(read(sound), "") << round;
        EXPECT_EQ(read(damaged).empty(), damaged == sound) << round;
    }
}

TEST_F(BatchFuzz, DamageUnderARightChecksumReachesEveryRefusal) {
    std::map<std::string, int> outcomes;
    for (int round = 0; round < rounds && !HasFailure(); round++)
        outcomes[read(sealed(mutated(sound_batch())))]++;
    for (const char *outcome :
         {"", "it ends early", "unknown format version", "unknown operation", "unknown kind of gap"})
        EXPECT_GT(outcomes[outcome], 0) << outcome;
    EXPECT_EQ(outcomes["wrong checksum"], 0);
}

TEST_F(BatchFuzz, EndlessVarintIsRefused) {
    EXPECT_EQ(read(sealed(header(any_columns()) + '#' + std::string(max_sequence_size, '\x80'))), "bad value size");
}

TEST_F(BatchFuzz, RandomBytes) {
    for (int round = 0; round < rounds && !HasFailure(); round++) {
        std::string bytes = noise(below(100));
        EXPECT_NE(read(bytes), "") << round;
        read(sealed(bytes));
        read(sealed(header(any_columns()) + bytes));
    }
}

} // namespace
} // namespace trickle::core
