// The compact form in which accumulators are stored and sent between parallel workers.
//
// A group's stored state is the format's version, negated, and then the state of each accumulator. Version 0 has no
// such mark: it starts with the group's number of rows, which is never negative.
#pragma once

#include "pg/fence.hpp"

namespace trickle::engine {

/// Raise it with any change to what an accumulator writes, and keep reading the earlier ones.
inline constexpr int state_version = 1;

class StateWriter {
  public:
    /// Most states are a few bytes, and StringInfo would start at a kilobyte.
    explicit StateWriter(std::size_t first_size = 128)
        : bytes_{static_cast<char *>(palloc(first_size)), VARHDRSZ, static_cast<int>(first_size), 0} {}

    static StateWriter for_group() {
        StateWriter state;
        state.number(-state_version);
        return state;
    }

    /// Seven bits a byte, after moving the sign to the lowest bit.
    void number(int128 value) {
        uint128 rest = (static_cast<uint128>(value) << 1) ^ static_cast<uint128>(value >> 127);
        for (; rest >= 0x80; rest >>= 7)
            appendStringInfoCharMacro(&bytes_, static_cast<char>(rest | 0x80));
        appendStringInfoCharMacro(&bytes_, static_cast<char>(rest));
    }
    void bytes(std::string_view value) {
        number(value.size());
        appendBinaryStringInfoNT(&bytes_, value.data(), static_cast<int>(value.size()));
    }

    /// A bytea.
    Datum finish() const {
        SET_VARSIZE(bytes_.data, bytes_.len);
        return PointerGetDatum(bytes_.data);
    }

  private:
    StringInfoData bytes_;
};

class StateReader {
  public:
    explicit StateReader(std::string_view bytes) : rest_(bytes) {}
    /// Raises for a version that it does not know, which has the refresh rebuild the table.
    static StateReader of_group(std::string_view bytes) {
        StateReader state(bytes);
        int128 mark = state.wide_number();
        if (mark < -state_version)
            refuse("has a format that this version of trickle does not know");
        state.version_ = mark < 0 ? static_cast<int>(-mark) : 0;
        state.rest_ = mark < 0 ? state.rest_ : bytes;
        return state;
    }

    int version() const { return version_; }
    /// Raises if anything is left.
    void finish() const {
        if (!rest_.empty())
            refuse("is corrupt");
    }

    int128 wide_number() {
        uint128 value = 0;
        for (int shift = 0;; shift += 7) {
            auto byte = static_cast<unsigned char>(take(1)[0]);
            value |= static_cast<uint128>(byte & 0x7f) << (shift % 128);
            if (byte < 0x80)
                return static_cast<int128>(value >> 1) ^ -static_cast<int128>(value & 1);
        }
    }
    int64 number() { return static_cast<int64>(wide_number()); }
    std::string_view bytes() { return take(number()); }
    /// A null is written as a negative number.
    std::optional<std::string_view> bytes_or_null() {
        int64 size = number();
        return size < 0 ? std::nullopt : std::optional(take(size));
    }

  private:
    static void refuse(const char *problem) {
        ereport(ERROR, errcode(pg::contents_diverged), errmsg("stored state of a group %s", problem),
                errhint("Call trickle.repair_stream_table() to rebuild it."));
    }

    std::string_view take(std::size_t size) {
        if (size > rest_.size())
            refuse("is corrupt");
        std::string_view taken(rest_.data(), size);
        rest_.remove_prefix(size);
        return taken;
    }

    std::string_view rest_;
    int version_ = state_version;
};

} // namespace trickle::engine
